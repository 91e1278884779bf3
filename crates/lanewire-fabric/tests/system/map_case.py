"""What the map's tests share: a browser, made-up fabrics, and ways to look at the page."""

import json

from bed import Case, fat_tree
from browser import Browser

# A node's label is its name, and then a line for its marks.
NAME = "it.ariaLabel.split('\\n')[0]"

# Whether `it` is on the screen, with nothing in front of its middle.
IS_IN_VIEW = """((box) => it.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2)))(
    it.getBoundingClientRect())"""


def node(snapshot, description):
    [found] = [it for it in snapshot["nodes"] if it["description"] == description]
    return found


def set_width(snapshot, description, port, width):
    [link] = [
        link
        for link in snapshot["links"]
        for end in link["ends"]
        if (end["description"], end["port"]) == (description, port)
    ]
    link["width"] = width


def set_keys(snapshot):
    """In the partition 0x0010, host1 is full, host2 limited and host3 outside, and so on in turn."""
    for each in snapshot["nodes"]:
        if each["description"].startswith("host"):
            keys = [[], ["0x8010"], ["0x0010"]][int(each["description"][4:]) % 3]
            each["ports"][0]["pkeys"] = ["0xffff", *keys]


class MapCase(Case):
    """Each test also checks that the page had no error and made no request."""

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.browser = cls.enterClassContext(Browser())
        cls.page, cls.other_page = cls.folder / "map.html", cls.folder / "other.html"
        cls.other_page.write_text("<!doctype html>")

    def setUp(self):
        self.browser.emulate()

    def tearDown(self):
        trouble = [
            "Runtime.exceptionThrown",
            "Log.entryAdded",
            "Page.javascriptDialogOpening",
        ]
        self.assertEqual(self.browser.seen(*trouble), [])
        requests = [
            event["request"]["url"]
            for event in self.browser.seen("Network.requestWillBeSent")
        ]
        self.assertEqual(requests, [self.page.as_uri()])

    def tree(self, spines, leaves, hosts_per_leaf):
        """The snapshot of a fat tree, for the test to change."""
        (self.folder / "tree").write_text(fat_tree(spines, leaves, hosts_per_leaf))
        return self.answer("show", "tree")

    def show(self, source):
        """Opens the map of a file or a snapshot."""
        if isinstance(source, dict):
            (self.folder / "made.json").write_text(json.dumps(source))
            source = "made.json"
        done = self.offline("map", source, "-o", self.page)
        self.assertEqual(done.returncode, 0, done)
        self.open_page()

    def open_page(self):
        # Opening the same address twice is a reload, which keeps the search and the partition.
        self.browser.open(self.other_page)
        self.browser.open(self.page)

    def selector(self, name):
        return f'#tiers :is([aria-label="{name}"], [aria-label^="{name}\\a "])'

    def names(self, selector):
        return self.browser.each(f"#tiers {selector}", NAME)

    def text(self, selector):
        return self.texts(selector)[0]

    def texts(self, selector):
        return self.browser.each(selector, "it.innerText")

    def count_cables(self, selector):
        lines = "it.getAttribute('d').split('M').length - 1"
        return sum(self.browser.each(f"svg {selector}", lines))

    def unfaded(self):
        is_solid = "[it, it.parentNode].every((each) => getComputedStyle(each).opacity === '1')"
        pairs = self.browser.each("#tiers .node", f"[{NAME}, {is_solid}]")
        return [name for name, is_solid in pairs if is_solid]

    def assert_in_view(self, selector):
        self.assertEqual(set(self.browser.each(selector, IS_IN_VIEW)), {True}, selector)

    def focus_after(self, *keys):
        """Presses keys, each of which must leave the focus in view, and gives the first line of what has it."""
        for key in keys:
            self.browser.press(key)
            self.assert_in_view(":focus")
        return self.browser.each(":focus", "it.ariaLabel ?? it.innerText")[0].split(
            "\n"
        )[0]
