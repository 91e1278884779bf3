"""What the map draws, in a real browser."""

import json

from bed import Subnet, fat_tree
from browser import middle
from map_case import IS_IN_VIEW, NAME, MapCase, node, set_keys, set_width


class Map(MapCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        net = fat_tree(2, 4, 2).replace(
            '"spine2"[3]  # lid 0 4xEDR', '"spine2"[3]  # lid 0 1xEDR'
        )
        with Subnet(cls.folder, net) as subnet:
            cls.snapshot = subnet.scan("scan.json")

    def test_tiers_and_faults(self):
        self.show("scan.json")
        top = dict(
            self.browser.each(
                "#tiers .node", f"[{NAME}, it.getBoundingClientRect().top]"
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
        kinds = [".plain", ".selected .line", ".fault .line"]
        self.assertEqual([self.count_cables(kind) for kind in kinds], [8, 0, 1])
        self.browser.click("#faults button")
        self.assertRegex(self.text("#details"), r"narrow-link\s+.* runs at 1x EDR")

    def test_search_and_selection(self):
        self.show("scan.json")
        lid = node(self.snapshot, "host5")["ports"][0]["lid"]
        for words in ["HOST5", "0x100051", f"lid {lid}"]:
            self.browser.type_into("#search", words)
            self.assertEqual(self.names(".match"), ["host5"], words)
        self.browser.press("Enter")
        self.assertIn("Port 1 to leaf3 port 1", self.text("#details"))
        self.browser.click("#details button")
        self.assertEqual(self.names(".selected"), ["leaf3"])
        self.browser.type_into("#search", "nobody")
        self.assertEqual(self.text("#results h2"), "0 matches")

    def test_partition_filter(self):
        self.show("scan.json")
        self.browser.each("#partition", "it.focus()")
        hosts = [f"host{number}" for number in range(1, 9)]
        for limited, outside in [(hosts[2:], []), ([], hosts[4:]), ([], [])]:
            self.browser.press("ArrowDown")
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
        for each, description in zip(snapshot["nodes"], descriptions * 4, strict=False):
            each["description"] = description
        (self.folder / "odd.json").write_text(json.dumps(snapshot))
        self.show("odd.json")
        self.browser.type_into("#search", "<")
        self.browser.press("ArrowDown", "Enter", "m", "p", "ArrowDown")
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
        is_on_top = f"(it.scrollIntoView({{block: 'nearest'}}), {IS_IN_VIEW})"
        self.assertEqual(
            set(
                self.browser.each("#tiers .switch, #tiers .host:last-child", is_on_top)
            ),
            {True},
        )
        self.browser.type_into("#search", "host2000")
        self.browser.click("#tiers .match")
        self.assertIn("Port 1 to leaf63 port 16", self.text("#details"))

    def test_a_faulty_cable_can_be_followed_past_other_cards(self):
        snapshot = self.tree(2, 28, 3)
        set_width(snapshot, "leaf25", 4, "1x")
        self.show(snapshot)
        points = """Array.from({length: 201}, (_, step) => it.getPointAtLength(it.getTotalLength() * step / 200)
            .matrixTransform(it.getScreenCTM())).map(({x, y}) => [Math.round(x), Math.round(y),
                document.elementFromPoint(x, y).closest('.card')?.querySelector('.switch').textContent])"""
        [line] = self.browser.each("svg .fault .line", points)
        ends = sorted([line[0], line[-1]], key=lambda point: point[1])
        for (x, y, _), name in zip(ends, ["spine1", "leaf25"], strict=True):
            [box] = self.browser.boxes(self.selector(name))
            self.assertTrue(box["left"] < x < box["right"], name)
            self.assertTrue(box["top"] - 2 <= y <= box["bottom"] + 2, name)
        crossings = [it for it in line if it[2] not in [None, "spine1", "leaf25"]]
        self.assertGreater(len(crossings), 50)
        # Each square is wider than a gap between two dashes.
        squares = [(x - 3, y - 3, 7, 7) for x, y, _ in crossings + ends]
        for square, colours in zip(squares, self.browser.pixels(*squares), strict=True):
            self.assertTrue(any(r > 150 and g < 90 for r, g, _ in colours), square)

    def marked_hosts(self):
        """A map of small squares. host1 to host3 are faulty; host4 to host6 are not."""
        snapshot = self.tree(1, 5, 30)
        set_keys(snapshot)
        for number in [1, 2, 3]:
            set_width(snapshot, f"host{number}", 1, "1x")
        self.show(snapshot)
        self.browser.press("p", "ArrowDown")

    def looks(self, names, margin=0):
        """Which pixels of each node differ clearly from its card, whatever their colour."""
        [card] = self.browser.boxes(f".card:has({self.selector('host1')[7:]})")
        middles = [middle(self.browser.boxes(self.selector(it))[0]) for it in names]
        half = 6 + margin
        areas = [
            (round(x) - half, round(y) - half, 2 * half, 2 * half) for x, y in middles
        ]
        [paper], *nodes = self.browser.pixels(
            (card["right"] - 6, card["bottom"] - 3, 1, 1), *areas
        )
        return [
            [
                max(abs(a - b) for a, b in zip(it, paper, strict=True)) > 70
                for it in pixels
            ]
            for pixels in nodes
        ]

    def assert_all_differ(self, looks):
        for index, one in enumerate(looks):
            for other in looks[:index]:
                self.assertGreater(
                    sum(a != b for a, b in zip(one, other, strict=True)), 12
                )

    def test_membership_shows_on_faulty_and_found_hosts(self):
        self.marked_hosts()
        hosts = [f"host{number}" for number in range(1, 7)]
        words = ["full member", "limited member", "not a member"]
        words = [f"{it} of 0x0010" for it in words] * 2
        self.assert_all_differ(self.looks(hosts))
        looks = []
        for host, expected in zip(hosts, words, strict=True):
            self.browser.type_into("#search", host)
            looks += self.looks([host])
            self.assertIn(expected, self.text("#matches"))
            self.browser.press("Enter", "m")
            self.browser.wait_for_frame()
            self.assertIn(expected, self.text("#details"))
            self.assertIn(expected, self.text("#tip"))
            self.browser.press("Escape", "Escape")
        self.assert_all_differ(looks[:3])
        self.assert_all_differ(looks[3:])
        self.assertEqual(
            self.texts("#members summary")[:2],
            ["50 full members", "50 limited members"],
        )
        self.browser.click(self.selector("host3"))
        self.browser.press("p", "ArrowDown")
        self.assertIn("full member of 0x7fff", self.text("#details"))

    def test_a_named_host_tells_its_membership_in_a_word(self):
        self.show("scan.json")
        self.browser.press("p", "ArrowDown", "ArrowDown")
        words = self.browser.each(
            "#tiers .host", "getComputedStyle(it, '::after').content"
        )
        self.assertEqual(words, ['"full"'] * 4 + ['"none"'] * 4)

    def test_the_marks_differ_in_every_colour_scheme(self):
        self.marked_hosts()
        for forced in ["active", "none"]:
            for scheme in ["light", "dark"]:
                with self.subTest(forced=forced, scheme=scheme):
                    self.browser.emulate(
                        forced_colors=forced, prefers_color_scheme=scheme
                    )
                    looks = self.looks(f"host{number}" for number in range(1, 7))
                    self.assert_all_differ([*looks, [False] * len(looks[0])])
                    plain = self.looks(["host22"], margin=3)
                    self.browser.type_into("#search", "host22")
                    found = self.looks(["host22"], margin=3)
                    self.browser.press("Enter", "/", "Backspace")
                    selected = self.looks(["host22"], margin=3)
                    self.browser.press("Escape")
                    self.assert_all_differ(plain + found)
                    self.assert_all_differ(plain + selected)

    def test_an_aggregation_node_is_part_of_its_switch(self):
        snapshot = self.tree(1, 2, 2)
        unit = "Mellanox Technologies Aggregation Node"
        node(snapshot, "host4")["description"] = unit
        self.show(snapshot)
        self.assertEqual(self.names(".host"), ["host1", "host2", "host3"])
        self.assertEqual(self.names(".switch + .aggregation"), [unit])
        self.assertIn("4 adapters, including 1 aggregation node", self.text("#summary"))
        self.browser.click("#tiers .aggregation")
        self.assertIn("aggregation node of leaf2", self.text("#details"))

    def test_nodes_without_cables_are_listed_by_name(self):
        snapshot = self.tree(1, 5, 30)
        snapshot["links"] = []
        for each in snapshot["nodes"]:
            each["ports"] = [port for port in each["ports"] if port["number"] == 0]
        self.show(snapshot)
        self.assertEqual(self.texts("#tiers h2"), ["6 switches", "150 adapters"])
        self.assertEqual(
            self.texts("#tiers .host"), [f"host{n}" for n in range(1, 151)]
        )
        is_on_top = f"(it.scrollIntoView({{block: 'nearest'}}), {IS_IN_VIEW})"
        self.assertEqual(set(self.browser.each("#tiers .node", is_on_top)), {True})
        self.assertLess(self.browser.each("main", "it.scrollHeight")[0], 1200)
        self.browser.click(self.selector("host7"))
        self.assertIn("0x0000000000100070", self.text("#details"))
