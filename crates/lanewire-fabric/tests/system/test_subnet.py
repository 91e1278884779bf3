"""The live commands, checked against OpenSM and infiniband-diags."""

import itertools
import json
import re
import subprocess

from bed import HERE, LANEWIRE, MEMORY_CAP, WATCHDOG, Case, Subnet, fat_tree

KINDS = {
    "Ca": "adapter",
    "Switch": "switch",
    "Router": "router",
    "CA": "adapter",
    "SW": "switch",
    "RT": "router",
}
SIDE = r"(\w\w) +(\d+) +(\d+) (0x\w+)"


def own_port(node, number):
    """The port that holds the LID and the GUID of this one."""
    wanted = 0 if node["kind"] == "switch" else number
    return next(port for port in node["ports"] if port["number"] == wanted)


def lids(snapshot):
    return {node["description"]: node["ports"][0]["lid"] for node in snapshot["nodes"]}


def keys_in(dump):
    """The table that smpquery prints, without its unused end."""
    keys = re.findall(r"0x\w{4}", dump)
    while keys and keys[-1] == "0x0000":
        keys.pop()
    return keys


class Agreement(Case):
    def agrees_with_ibnetdiscover(self, subnet, snapshot):
        """Parses the tool's output here, so that the check does not rely on the crate's parser."""
        nodes = snapshot["nodes"]
        listed = re.findall(
            r'(\w+)\s+: (0x\w+) ports (\d+) .*?"(.*)"',
            subnet.output("ibnetdiscover", "--list"),
        )
        self.assertEqual(
            sorted(
                (node["kind"], node["guid"], node["port_count"], node["description"])
                for node in nodes
            ),
            sorted(
                (KINDS[kind], guid, int(ports), name)
                for kind, guid, ports, name in listed
            ),
        )

        def side(end):
            port = own_port(nodes[end["node"]], end["port"])
            return (
                nodes[end["node"]]["kind"],
                str(port["lid"]),
                str(end["port"]),
                port["guid"],
            )

        ours = [
            (*side(near), link["width"], link["speed"], *side(far))
            for link in snapshot["links"]
            for near, far in itertools.permutations(link["ends"])
        ]
        theirs = re.findall(
            rf"{SIDE} (\w+) (\w+) - {SIDE}", subnet.output("ibnetdiscover", "--ports")
        )
        self.assertEqual(
            sorted(ours),
            sorted(tuple(KINDS.get(word, word) for word in row) for row in theirs),
        )

    def agrees_with_smpquery(self, subnet, snapshot):
        ports = [(node, port) for node in snapshot["nodes"] for port in node["ports"]]
        targets = [
            f"{own_port(node, port['number'])['lid']} {port['number'] if node['kind'] == 'switch' else 0}"
            for node, port in ports
        ]
        (self.folder / "targets").write_text("\n".join(targets))
        # One process for each table, so four at a time.
        script = """split -n l/4 targets part-
            for part in part-a?; do xargs -a $part -L1 smpquery pkeys >$part.out & done
            wait; cat part-a?.out"""
        dumps = subnet.output("sh", "-c", script).split("capacity")[:-1]
        self.assertEqual(
            [port["pkeys"] for _, port in ports], list(map(keys_in, dumps))
        )


class DefaultSubnet(Agreement):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.subnet = cls.enterClassContext(Subnet(cls.folder, fat_tree(2, 4, 2)))
        cls.snapshot = cls.subnet.scan("scan.json")
        cls.lids = lids(cls.snapshot)

    def test_a_scan_agrees_with_the_diagnostic_tools(self):
        self.assertEqual(
            (len(self.snapshot["nodes"]), len(self.snapshot["links"])), (14, 16)
        )
        self.agrees_with_ibnetdiscover(self.subnet, self.snapshot)
        self.agrees_with_smpquery(self.subnet, self.snapshot)
        self.assertEqual(
            self.answer("check", "scan.json", "--partitions", "partitions.conf")[
                "faults"
            ],
            [],
        )

    def test_every_output_of_ibnetdiscover_reads_as_the_same_fabric(self):
        for options in [
            [],
            ["--ports"],
            ["--list"],
            ["--grouping", "--full", "--show", "--max_hops"],
        ]:
            (self.folder / "printed").write_text(
                self.subnet.output("ibnetdiscover", *options)
            )
            shown = self.answer("show", "printed")
            self.assertEqual(
                (len(shown["nodes"]), len(shown["links"])),
                (14, 0 if "--list" in options else 16),
            )
            self.assertEqual(self.answer("diff", "scan.json", "printed")["changes"], [])

    def test_every_form_of_iblinkinfo_and_the_lists_of_nodes_read_as_the_same_fabric(
        self,
    ):
        for command, adapters, switches, links in [
            ("iblinkinfo", 8, 6, 16),
            ("iblinkinfo --line", 8, 6, 16),
            ("iblinkinfo --additional", 8, 6, 16),
            ("iblinkinfo --line --additional", 8, 6, 16),
            ("iblinkinfo --switches-only", 8, 6, 16),
            ("iblinkinfo --switches-only --line", 8, 6, 16),
            ("iblinkinfo --cas-only", 8, 4, 8),
            ("iblinkinfo --cas-only --line", 8, 4, 8),
            ("iblinkinfo --Direct 0,1,3", 0, 5, 4),
            ("ibhosts", 8, 0, 0),
            ("ibswitches", 0, 6, 0),
            ("ibnodes", 8, 6, 0),
        ]:
            with self.subTest(command):
                (self.folder / "printed").write_text(
                    self.subnet.output(*command.split())
                )
                shown = self.answer("show", "printed")
                kinds = [node["kind"] for node in shown["nodes"]]
                self.assertEqual(
                    (len(kinds), len(shown["links"])), (adapters + switches, links)
                )
                # One node's listing does not tell what its peers are.
                if "--Direct" not in command:
                    self.assertEqual(kinds.count("switch"), switches)
                self.assertEqual(
                    self.answer("diff", "scan.json", "printed")["changes"], []
                )
                self.assertEqual(
                    self.answer("diff", "printed", "scan.json")["changes"], []
                )
                self.assertEqual(self.answer("check", "printed")["faults"], [])

    def test_a_node_name_map_gives_the_names_that_ibnetdiscover_gives(self):
        (self.folder / "names").write_text(
            '# comment\n0x200001 "rack 1" # top\n  0x0000000000100020\tlogin\n0x200001 "again"\n0x200002\n3145729 "core"\n'
        )
        option = ["--node-name-map", "names"]
        expected = re.findall(
            r'"(.*)"', self.subnet.output("ibnetdiscover", "--list", *option)
        )
        self.assertLess({"rack 1", "login", "core", "leaf2"}, set(expected))
        (self.folder / "links").write_text(self.subnet.output("iblinkinfo"))
        for file in ["scan.json", "links"]:
            nodes = self.answer("show", file, *option)["nodes"]
            self.assertCountEqual([node["description"] for node in nodes], expected)

    def test_reach_and_path_agree_with_opensm_for_every_pair_and_key(self):
        answers = []
        for a, b in itertools.product(
            [f"host{number}" for number in range(1, 9)], repeat=2
        ):
            for key in ["0x7fff", "0x0010", "0x8020"]:
                ends = ["--slid", self.lids[a], "--dlid", self.lids[b]]
                has_path = "dlid" in self.subnet.output(
                    "saquery", "PathRecord", *ends, "--pkey", key
                )
                status = 0 if has_path else 1
                self.assertEqual(
                    self.offline("reach", "scan.json", a, b, "--pkey", key).returncode,
                    status,
                    (a, b, key),
                )
                path = self.subnet.fabric(
                    "path", self.lids[a], self.lids[b], "--pkey", key
                )
                self.assertEqual(path.returncode, status, path)
                answers.append(has_path)
        # All in the default partition, those with host1 or host2 in Storage, and four hosts in Tenant.
        self.assertEqual(sum(answers), 64 + (64 - 36) + 16)

    def test_a_path_record_has_the_fields_that_saquery_shows(self):
        path = self.subnet.answer("path", "host1", "0x100051", "--pkey", "0x10")["path"]
        ends = ["--slid", self.lids["host1"], "--dlid", self.lids["host5"]]
        record = dict(
            re.findall(
                r"(\w+)\.\.+(\S+)",
                self.subnet.output("saquery", "PathRecord", *ends, "--pkey", "0x8010"),
            )
        )
        self.assertEqual(
            (path["source_gid"], path["destination_gid"]),
            (record["sgid"], record["dgid"]),
        )
        self.assertEqual(
            (path["source_lid"], path["destination_lid"]),
            (int(record["slid"]), int(record["dlid"])),
        )
        self.assertEqual(path["pkey"], record["pkey"])
        self.assertEqual(
            (path["mtu"], record["mtu"], path["gigabits"], record["rate"]),
            (2048, "0x84", 100, "0x90"),
        )
        self.assertEqual(path["packet_lifetime"], int(record["pkt_life"], 16) & 0x3F)

    def test_the_administrator_gives_each_key_table(self):
        for node in self.snapshot["nodes"]:
            for port in node["ports"]:
                table = self.subnet.answer(
                    "pkeys", "--lid", node["ports"][0]["lid"], "--port", port["number"]
                )
                self.assertEqual(table["pkeys"], port["pkeys"])

    def test_ports_and_info_show_this_host(self):
        [port] = self.subnet.answer("ports")
        self.assertEqual(
            (port["lid"], port["pkeys"]),
            (self.lids["host1"], ["0xffff", "0x8010", "0x8020"]),
        )
        self.assertEqual(
            json.loads(self.subnet.output(LANEWIRE, "info", "--json"))["ports"], [port]
        )
        self.assertIn(
            self.subnet.output(LANEWIRE, "fabric", "ports"),
            self.subnet.output(LANEWIRE, "info"),
        )

    def test_refusals_name_their_cause(self):
        for arguments, cause in [
            ("pkeys --sa-key 0", "SA_Key"),
            ("pkeys --lid 999", "no port with LID 999"),
            ("pkeys --block 2", "no block 2"),
            (f"pkeys --lid {self.lids['leaf1']} --port 9", "ports 0 to 4"),
            ("path host1 host99", "no host, GUID or LID `host99`"),
            ("scan -o never.json --device mlx9_9", "mlx9_9 has no InfiniBand port"),
        ]:
            done = self.subnet.fabric(*arguments.split())
            self.assertEqual(done.returncode, 2, done)
            self.assertIn(cause, done.stderr)
        self.assertFalse((self.folder / "never.json").exists())


class OtherSubnets(Agreement):
    def kinds(self, *arguments):
        answer = self.answer(*arguments, status=1)
        found = answer["faults" if arguments[0] == "check" else "changes"]
        return [(item["kind"], item["message"]) for item in found]

    def test_a_tree_of_648_hosts(self):
        with Subnet(self.folder, fat_tree(18, 36, 18)) as subnet:
            snapshot = subnet.scan("scan.json")
            self.assertEqual(
                (len(snapshot["nodes"]), len(snapshot["links"])), (702, 1296)
            )
            self.agrees_with_ibnetdiscover(subnet, snapshot)
            self.agrees_with_smpquery(subnet, snapshot)

    def test_a_pulled_cable_shows_in_diff(self):
        with Subnet(self.folder, fat_tree(2, 4, 2)) as subnet:
            subnet.scan("old.json")
            subnet.console('Unlink "leaf1"[3]')
            subnet.scan_until(
                "new.json",
                lambda snapshot: (
                    len(snapshot["links"]) == 15 and not snapshot["unanswered"]
                ),
            )
            (self.folder / "down").write_text(subnet.output("iblinkinfo", "--down"))
        for file in ["new.json", "down"]:
            self.assertEqual(
                self.kinds("diff", "old.json", file),
                [("link-vanished", "leaf1 port 3 - spine1 port 1, 4x EDR")],
            )

    def test_error_counters_agree_with_perfquery_and_are_not_reset(self):
        names = [
            "SymbolErrorCounter",
            "LinkErrorRecoveryCounter",
            "LinkDownedCounter",
            "PortRcvErrors",
            "PortRcvRemotePhysicalErrors",
            "PortRcvSwitchRelayErrors",
            "PortXmitDiscards",
            "PortXmitConstraintErrors",
            "PortRcvConstraintErrors",
            "LocalLinkIntegrityErrors",
            "ExcessiveBufferOverrunErrors",
            "VL15Dropped",
        ]
        counts = dict(zip(names, [700, *range(2, 12), 600]))

        def errors(snapshot, name, number):
            [node] = [node for node in snapshot["nodes"] if node["description"] == name]
            return next(port for port in node["ports"] if port["number"] == number).get(
                "errors"
            )

        with Subnet(self.folder, fat_tree(2, 4, 2)) as subnet:
            subnet.scan("clean.json")
            subnet.console(
                'PerformanceSet "host3"[1] PortCounters.SymbolErrorCounter=9'
            )
            subnet.scan_until("few.json", lambda new: errors(new, "host3", 1))
            for name, count in counts.items():
                subnet.console(f'PerformanceSet "leaf2"[3] PortCounters.{name}={count}')
            snapshot = subnet.scan_until(
                "many.json", lambda new: errors(new, "leaf2", 3) == counts
            )
            printed = subnet.output("perfquery", lids(snapshot)["leaf2"], 3)
            self.assertIsNone(
                errors(subnet.scan("none.json", "--no-counters"), "leaf2", 3)
            )
        queried = {
            name: int(count) for name, count in re.findall(r"(\w+):\.+(\d+)\n", printed)
        }
        self.assertEqual({name: queried[name] for name in names}, counts)
        for question in [("check",), ("diff", "clean.json")]:
            [minor] = self.answer(*question, "few.json")["minor"]
            self.assertRegex(
                minor["message"], r"host3 port 1 .*SymbolErrorCounter \+?9;"
            )
            [(_, message)] = self.kinds(*question, "many.json")
            self.assertRegex(
                message, r"leaf2 port 3 .*SymbolErrorCounter \+?700,.* spine1 port 2"
            )

    def test_a_line_is_too_long_exactly_when_opensm_fails_on_it(self):
        (self.folder / "fabric").write_text(fat_tree(1, 1, 2))
        for length, status in [(4094, 0), (4095, 1)]:
            # OpenSM takes the last byte of the longer comment for a line.
            (self.folder / "long.conf").write_text(
                "Default=0x7fff : ALL=full;\n" + "#".ljust(length, "x") + "\n"
            )
            bed = [
                HERE / "ib-subnet",
                "--net",
                "fabric",
                "--partitions",
                "long.conf",
                "true",
            ]
            done = subprocess.run(
                [*MEMORY_CAP, *bed],
                cwd=self.folder,
                capture_output=True,
                text=True,
                timeout=WATCHDOG,
                check=False,
            )
            self.assertEqual(
                (done.returncode, "PARSE ERROR" in done.stderr),
                (125 * status, bool(status)),
                done,
            )
            faults = self.answer(
                "check", "fabric", "--partitions", "long.conf", status=status
            )["faults"]
            self.assertEqual(
                [fault["kind"] for fault in faults], ["long-line"] * status
            )

    def test_losses_are_retried_and_a_silent_node_is_listed(self):
        with Subnet(self.folder, fat_tree(2, 4, 2)) as subnet:
            subnet.console('Error "host3"[1] 50')
            subnet.console('Error "host5"[1] 100')
            snapshot = subnet.scan_until(
                "scan.json", lambda snapshot: snapshot["unanswered"], "--retries", "40"
            )
            done = subnet.fabric("scan", "-o", "again.json", "--retries", "40")
        self.assertEqual(set(lids(snapshot)) & {"host3", "host5"}, {"host3"})
        self.assertIn(
            "unanswered: the node behind leaf3 port 1 did not answer", done.stdout
        )
        self.assertIn("reading keys: 13 nodes", done.stderr)

    def test_a_repeated_guid_is_found(self):
        with Subnet(self.folder, fat_tree(2, 4, 2)) as subnet:
            subnet.console('Guid "leaf3" 0x200002')
            snapshot = subnet.scan_until(
                "scan.json",
                lambda snapshot: (
                    len({node["guid"] for node in snapshot["nodes"]}) == 13
                ),
            )
        self.assertEqual((len(snapshot["nodes"]), len(snapshot["links"])), (14, 16))
        self.assertIn("repeated-guid", dict(self.kinds("check", "scan.json")))

    def test_slow_links_a_router_and_two_ports_on_an_adapter(self):
        net = fat_tree(2, 4, 2).replace(
            'Switch 4 "leaf1"', 'Switch 8 "leaf1"\n[5] "gateway"[1]  # lid 0 4xEDR'
        )
        net = net.replace(
            'Switch 4 "leaf2"', 'Switch 8 "leaf2"\n[5] "host2"[2]  # lid 0 4xEDR'
        )
        net = net.replace('Ca 1 "host2"', 'Ca 2 "host2"\n[2] "leaf2"[5]  # lid 0 4xEDR')
        net = net.replace('"host3"[1]  # lid 0 4xEDR', '"host3"[1]  # lid 0 1xEDR')
        for end in ['"host5"[1]', '"leaf3"[1]']:
            net = net.replace(f"{end}  # lid 0 4xEDR", f"{end}  # lid 0 4xQDR")
        net += '\nrtguid=0x400000\nRt 1 "gateway"\n[1] "leaf1"[5]  # lid 0 4xEDR\n'
        with Subnet(self.folder, net) as subnet:
            self.agrees_with_ibnetdiscover(subnet, subnet.scan("scan.json"))
            (self.folder / "ports").write_text(
                subnet.output("ibnetdiscover", "--ports")
            )
            (self.folder / "links").write_text(subnet.output("iblinkinfo"))
            (self.folder / "lines").write_text(subnet.output("iblinkinfo", "--line"))
        for file in ["scan.json", "ports", "links", "lines"]:
            self.assertEqual(self.answer("diff", file, "scan.json")["changes"], [])
        # ibsim runs the router at QDR, and with --line it looks like a slow adapter.
        for file in ["scan.json", "ports", "links"]:
            [narrow, slow] = self.kinds("check", file)
            self.assertRegex(" ".join(narrow), "narrow-link .*host3.* runs at 1x EDR")
            self.assertRegex(" ".join(slow), "slow-link .*host5.* runs at 4x QDR")

    def test_the_partitions_file_is_read_as_opensm_reads_it(self):
        partitions = """
            # No line for the default partition: OpenSM makes it, with itself as the one full member.
            First : ALL_CAS, 0x100021=full;
            Group=0x8040, ipoib, mtu=5, defmember=full :
                mgid=ff12:401b::0707,sl=1
                0x100011, 0x100021=limi
                1048625=both, SELF ;
            Group : ALL_SWITCHES=limited, 0x100011=limited; 0100 : 0x100041=full ;
            Overridden=0x50 : 0x100011=full, ALL=limited, 0x100051=full;
        """ + "".join(
            f"Many{key}={key} : 0x100011=full;\n" for key in range(0x100, 0x128)
        )
        with Subnet(self.folder, fat_tree(2, 4, 2), partitions.rstrip(" ")) as subnet:
            snapshot = subnet.scan("scan.json")
            self.agrees_with_smpquery(subnet, snapshot)
            table = snapshot["nodes"][0]["ports"][0]["pkeys"]
            self.assertEqual(len(table), 44)
            self.assertEqual(subnet.answer("pkeys")["pkeys"], table)
            self.assertEqual(
                subnet.answer("pkeys", "--block", "1")["pkeys"], table[32:]
            )
        self.assertEqual(
            self.answer("check", "scan.json", "--partitions", "partitions.conf")[
                "faults"
            ],
            [],
        )
        (self.folder / "edited.conf").write_text(
            partitions.replace("0x100051=full", "0x100061=full")
        )
        faults = self.kinds("check", "scan.json", "--partitions", "edited.conf")
        self.assertEqual([kind for kind, _ in faults], ["wrong-membership"] * 2)
