"""The map, in a real browser."""

import json

from bed import Case, Subnet, fat_tree
from browser import Browser


class Map(Case):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.browser = cls.enterClassContext(Browser())
        net = fat_tree(2, 4, 2).replace(
            '"spine2"[3]  # lid 0 4xEDR', '"spine2"[3]  # lid 0 1xEDR'
        )
        with Subnet(cls.folder, net) as subnet:
            cls.snapshot = subnet.scan("scan.json")

    def show(self, file):
        done = self.offline("map", file, "-o", "map.html")
        self.assertEqual(done.returncode, 0, done)
        self.browser.open(self.folder / "map.html")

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
        self.assertEqual(requests, [(self.folder / "map.html").as_uri()])

    def names(self, selector):
        return self.browser.each(f"#tiers {selector}", "it.title")

    def text(self, selector):
        return self.browser.each(selector, "it.innerText")[0]

    def test_tiers_and_faults(self):
        self.show("scan.json")
        top = dict(
            self.browser.each(
                "#tiers .node", "[it.title, it.getBoundingClientRect().top]"
            )
        )
        self.assertEqual(len(top), 14)
        self.assertTrue(
            top["spine1"]
            == top["spine2"]
            < top["leaf1"]
            == top["leaf4"]
            < top["host1"],
            top,
        )
        self.assertEqual(self.names(".fault"), ["spine2", "leaf3"])
        self.assertEqual(
            self.browser.each(
                "#cables path", "it.getAttribute('d').split('M').length - 1"
            ),
            [8, 0, 1],
        )
        self.browser.click("#faults button")
        self.assertRegex(self.text("#details"), "narrow-link .* runs at 1x EDR")

    def test_search_and_selection(self):
        self.show("scan.json")
        [lid] = [
            node["ports"][0]["lid"]
            for node in self.snapshot["nodes"]
            if node["description"] == "host5"
        ]
        for words in ["HOST5", "0x100051", f"lid {lid}"]:
            self.browser.type_into("#search", words)
            self.assertEqual(self.names(".match"), ["host5"], words)
        self.browser.press("Enter", 13)
        self.assertIn("Port 1 to leaf3 port 1", self.text("#details"))
        self.browser.click("#details button")
        self.assertEqual(self.names(".selected"), ["leaf3"])
        self.browser.type_into("#search", "nobody")
        self.assertEqual(self.text("#results").strip(), "0 matches")

    def test_partition_filter(self):
        self.show("scan.json")
        self.browser.each("#partition", "it.focus()")
        hosts = [f"host{number}" for number in range(1, 9)]
        for limited, outside in [(hosts[2:], []), ([], hosts[4:]), ([], [])]:
            self.browser.press("ArrowDown", 40)
            self.assertEqual(
                (self.names(".limited"), self.names(".outside")), (limited, outside)
            )

    def test_a_description_stays_text(self):
        descriptions = [
            "</script><b id=made>",
            "<!--<script>",
            "\"'><img id=made src=x>",
            "{data} &amp; \u2028{script}",
        ]
        snapshot = json.loads(json.dumps(self.snapshot))
        for node, description in zip(snapshot["nodes"], descriptions * 4, strict=False):
            node["description"] = description
        (self.folder / "odd.json").write_text(json.dumps(snapshot))
        self.show("odd.json")
        self.browser.type_into("#search", "<")
        self.browser.click("#faults button")
        self.assertEqual(
            set(self.browser.each("#tiers .node", "it.textContent")), set(descriptions)
        )
        self.assertEqual(self.browser.each("#made", "it.tagName"), [])

    def test_2048_hosts_stay_readable(self):
        (self.folder / "large").write_text(fat_tree(32, 64, 32))
        self.show("large")
        boxes = self.browser.each("#tiers .node", "it.getBoundingClientRect().toJSON()")
        self.assertEqual(len(boxes), 2048 + 96)
        self.assertGreaterEqual(
            min(min(box["width"], box["height"]) for box in boxes), 12
        )
        [(width, room, height)] = self.browser.each(
            "main", "[it.scrollWidth, it.clientWidth, it.scrollHeight]"
        )
        self.assertTrue(width <= room and height < 2 * 900, (width, room, height))
        self.assertEqual(
            set(
                self.browser.each("#tiers .switch", "it.scrollWidth <= it.clientWidth")
            ),
            {True},
        )
        is_on_top = """(it.scrollIntoView({block: 'nearest'}), ((box) =>
            document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2) === it)(it.getBoundingClientRect()))"""
        self.assertEqual(
            set(
                self.browser.each("#tiers .switch, #tiers .host:last-child", is_on_top)
            ),
            {True},
        )
        self.browser.type_into("#search", "host2000")
        self.browser.click("#tiers .match")
        self.assertIn("Port 1 to leaf63 port 16", self.text("#details"))
