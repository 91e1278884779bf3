"""Finding one's way in the map, with keys, a mouse and a phone."""

from bed import Subnet, fat_tree
from browser import middle
from map_case import MapCase, node, set_keys, set_width


class Use(MapCase):
    def show_large(self):
        """1,200 hosts, more than a screen holds. The cable from spine2 to leaf3 is narrow."""
        snapshot = self.tree(2, 40, 30)
        set_keys(snapshot)
        set_width(snapshot, "spine2", 3, "1x")
        self.show(snapshot)

    def assert_whole_fabric(self):
        self.assertEqual(self.names(".selected"), [])
        self.assertEqual(len(self.unfaded()), 1242)
        self.assertEqual(self.texts("#panel section:not([hidden]) h2"), ["1 fault"])
        self.assert_in_view("#faults button")
        self.assertEqual(self.count_cables(".line"), 1)

    def click_background(self):
        [box] = self.browser.boxes("main")
        self.browser.click_at(box["x"] + 5, box["y"] + 200)

    def test_escape_and_the_background_clear_the_selection(self):
        self.show_large()
        ways = [
            lambda: self.browser.press("Escape"),
            self.click_background,
            lambda: self.browser.click("#clear"),
        ]
        for clear in ways:
            for target in [self.selector("leaf9"), "#faults button"]:
                self.browser.click(target)
                self.browser.click("#details li:last-child > button")
                self.assertNotEqual(self.names(".selected"), [])
                clear()
                self.assert_whole_fabric()
        self.browser.press("/", *"host7", "Enter", "Escape")
        self.assertEqual(
            (self.names(".selected"), self.names(".match")), ([], ["host7"])
        )
        self.browser.press("Escape")
        self.assert_whole_fabric()

    def test_a_few_keys_reach_the_faults_and_the_results(self):
        self.show_large()
        self.assertRegex(self.focus_after("Tab", "Tab", "Tab"), "^narrow-link")
        self.assertEqual(self.focus_after("Tab"), "spine1")
        stops = self.browser.each("#tiers .node", "it.tabIndex")
        self.assertEqual(stops.count(0), 1)
        self.assertEqual(
            self.focus_after("End", "ArrowDown", "End", "ArrowDown", "End"), "host1200"
        )
        self.assertRegex(self.focus_after("f"), "^narrow-link")
        self.assertEqual(
            self.focus_after("Enter", "ArrowDown", "Enter"), self.names(".selected")[0]
        )
        self.assertRegex(self.focus_after("Backspace"), r"^\w+ port \d+$")
        self.assertRegex(self.focus_after("Escape"), "^narrow-link")
        self.assertEqual(self.focus_after("/", *"ost", "ArrowDown"), "host1")
        self.assertEqual(
            self.focus_after("PageDown", "PageDown", "ArrowDown"), "host22"
        )
        self.assertEqual(self.focus_after("End", "Enter"), "host201")
        self.assertEqual(self.focus_after("End", "Enter"), "host1200")
        self.assert_in_view("#tiers .selected")
        self.assertEqual(self.focus_after("Escape", "ArrowUp"), "host1199")
        self.assertRegex(self.focus_after("Tab"), "^narrow-link")

    def test_the_arrow_keys_move_on_the_map(self):
        self.show_large()
        self.assertEqual(self.focus_after("m", "ArrowRight"), "spine2")
        self.assertEqual(
            self.focus_after("PageDown", "Home", "ArrowRight", "ArrowRight"), "leaf1"
        )
        self.assertRegex(self.focus_after("ArrowDown"), r"^host[1-8]$")
        self.assertEqual(self.focus_after("Home", "ArrowRight", "ArrowDown"), "host10")
        self.browser.wait_for_frame()
        self.assertEqual(self.text("#tip"), "host10")
        self.assertEqual(
            self.focus_after("Enter", "d", "ArrowDown"), "Port 1 to leaf1 port 10"
        )
        self.assertEqual(self.focus_after("m", "PageUp"), "leaf1")

    def test_the_filter_applies_after_going_back(self):
        self.show_large()
        self.browser.press("p", "ArrowDown", "/", *"host5")
        self.browser.open(self.other_page)
        self.browser.go_back()
        self.assertEqual(
            self.browser.each("input, select", "it.value"), ["host5", "0x0010"]
        )
        self.assertEqual(
            [len(self.names(it)) for it in [".limited", ".outside"]], [400, 400]
        )
        self.assertEqual(self.names(".match"), ["host5"])

    def test_the_panel_shows_what_is_new_at_its_top(self):
        self.show_large()
        actions = [
            (lambda: self.browser.click(self.selector("leaf2")), "#details", "leaf2"),
            (
                lambda: self.browser.press("/", *"leaf"),
                "#results",
                "40 partial matches",
            ),
            (lambda: self.browser.click(self.selector("leaf4")), "#details", "leaf4"),
            (
                lambda: self.browser.click("#details li:last-child > button"),
                "#details",
                "spine2",
            ),
        ]
        self.browser.click(self.selector("leaf1"))
        for act, section, title in actions:
            self.browser.each("#panel", "it.scrollBy(0, 1000)")
            self.assertGreater(self.browser.each("#panel", "it.scrollTop")[0], 500)
            act()
            self.assertEqual(self.text(f"{section} h2"), title)
            self.assert_in_view(f"{section} h2")
            [panel, heading] = self.browser.boxes(f"#panel, {section} h2")
            self.assertLess(heading["top"] - panel["top"], 20)
        self.assertEqual(
            self.texts("#details .marked > button"), ["Port 4 to leaf4 port 32"]
        )
        self.assert_in_view("#details .marked")

    def test_a_faulty_link_shows_both_ends(self):
        self.show_large()

        def click_the_cable():
            self.browser.click_at(*middle(self.browser.boxes("svg .fault .line")[0]))

        def click_its_port():
            self.browser.click(self.selector("leaf3"))
            self.browser.click("#details ul:last-child button")

        for click in [
            lambda: self.browser.click("#faults button"),
            click_the_cable,
            click_its_port,
        ]:
            click()
            self.assertEqual(self.names(".selected"), ["spine2", "leaf3"])
            self.assertCountEqual(
                self.texts("#details .marked > button"),
                ["spine2 port 3", "leaf3 port 32"],
            )
            self.assert_in_view("#details .marked, #tiers .selected")
            labels = self.browser.each("svg text", "[it.getBBox().y, it.textContent]")
            self.assertEqual(
                [text for _, text in sorted(labels)], ["port 3", "port 32"]
            )
            self.browser.press("Escape")

    def test_error_counts_of_a_scan_show_at_their_ports(self):
        counts = {"host1": 3, "host3": 65535, "host5": 50, "host6": 60, "host7": 70}

        def has_all(snapshot):
            return all(node(snapshot, it)["ports"][0]["errors"] for it in counts)

        with Subnet(self.folder, fat_tree(2, 4, 2)) as subnet:
            for name, count in counts.items():
                subnet.console(
                    f'PerformanceSet "{name}"[1] PortCounters.SymbolErrorCounter={count}'
                )
            subnet.scan_until("errors.json", has_all)
        check = self.answer("check", "errors.json", status=1)
        self.show("errors.json")
        self.assertEqual(self.text("#faults h2"), "4 faults, grouped")
        self.assertEqual(
            self.texts("#faults button:has(.kind)"),
            [f"port-errors {fault['message']}" for fault in check["faults"]],
        )
        self.assertEqual(
            self.names(".host.fault"), ["host3", "host5", "host6", "host7"]
        )
        [minor] = check["minor"]
        self.assertEqual(self.focus_after("f", "End", "Enter", "End"), minor["message"])
        self.browser.press("Enter")
        self.assertEqual(self.names(".selected"), ["leaf1", "host1"])
        self.assertIn("SymbolErrorCounter 3", self.texts("#details .marked small"))
        saturated = "SymbolErrorCounter 65535 (saturated)"
        for name, where in [("host3", ""), ("leaf2", "at the other end: ")]:
            self.browser.click(self.selector(name))
            self.assertIn(where + saturated, self.texts("#details small"))

    def test_a_fault_of_hundreds_of_cables(self):
        snapshot = self.tree(2, 40, 30)
        set_width(snapshot, "spine2", 3, "1x")
        for number in range(1, 301):
            set_width(snapshot, f"host{number}", 1, "1x")
        self.show(snapshot)
        odd, group = self.answer("check", "made.json", status=1)["faults"]
        self.assertEqual(self.text("#faults h2"), "301 faults, grouped")
        self.assert_in_view("#faults button")
        self.assertEqual(self.focus_after("f"), f"narrow-link {odd['message']}")
        self.browser.press("ArrowDown", "Enter")
        self.assertEqual(
            set(self.unfaded()), {end["description"] for end in group["places"]}
        )
        self.assertEqual(self.text("#details h3"), "300 faults")
        self.assert_in_view("#details h3")
        last = self.focus_after("End", "Enter", "End")
        self.assertEqual(last, group["parts"][-1]["message"])
        self.browser.press("Enter")
        self.assertCountEqual(
            self.names(".selected"),
            [end["description"] for end in group["parts"][-1]["places"]],
        )
        self.assertEqual(self.focus_after("Backspace"), last)
        [own] = [it["message"] for it in group["parts"] if "host2 " in it["message"]]
        for name, fault in [("host2", own), ("leaf1", group["message"][:200] + "…")]:
            self.browser.click(self.selector(name))
            self.assertEqual(
                self.texts("#details button:has(.kind)"), [f"narrow-link {fault}"]
            )

    def test_a_fault_of_every_host_does_not_hide_a_bad_cable(self):
        snapshot = self.tree(2, 4, 10)
        for number in range(1, 41):
            node(snapshot, f"host{number}")["ports"][0]["pkeys"] = ["0xffff", "0x0010"]
        set_width(snapshot, "host7", 1, "1x")
        self.show(snapshot)
        self.assertEqual(self.names(".fault"), ["leaf1", "host7"])
        self.assertRegex(self.text("#faults small"), "does not mark it")
        self.assertRegex(self.focus_after("f", "ArrowDown"), "^no-full-member")
        self.browser.click(self.selector("host9"))
        self.assertRegex(self.text("#details button:has(.kind)"), "^no-full-member")

    def test_a_search_spares_the_selection_and_the_found_hosts_switch(self):
        self.show_large()
        self.browser.click(self.selector("spine1"))
        self.browser.press("/", *"host65")
        self.assertEqual(self.unfaded(), ["spine1", "leaf3", "host65"])

    def test_a_phone(self):
        for width, height in [(360, 640), (740, 360)]:
            with self.subTest(width=width):
                self.browser.emulate(width, height, phone=True)
                self.show_large()
                [box] = self.browser.boxes("main")
                self.assertGreater(
                    box["width"] * box["height"],
                    width * height * (0.7 if width < height else 0.5),
                )
                overflow = self.browser.each(
                    "html, main", "it.scrollWidth - it.clientWidth"
                )
                self.assertEqual(overflow, [0, 0])
                self.assertEqual(self.browser.evaluate("innerWidth"), width)
                sizes = [
                    min(it["width"], it["height"])
                    for it in self.browser.boxes("#tiers .node")
                ]
                self.assertGreaterEqual(min(sizes), 24)
                if width < height:
                    self.assertEqual(self.text("#fold"), "1 fault")
                    self.browser.click("#fold")
                self.assert_in_view("#faults button")
                self.browser.click(self.selector("host900"))
                self.assert_in_view("#tiers .selected, #details h2, #details button")
                self.browser.click("#clear")
                self.assertEqual(self.browser.boxes("main"), [box])
