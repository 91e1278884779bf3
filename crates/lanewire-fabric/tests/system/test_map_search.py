"""The map's search against the command's."""

import json

from map_case import MapCase, node

DESCRIPTIONS = {
    "host1": "node1.example.org mlx5_0",
    "host2": "node1.example.org mlx5_1",
    "host3": "node1.example.net mlx5_0",
    "host4": "Node4 HCA-1",
    "host5": " MT4129 ConnectX7   Mellanox Technologies ",
    "host6": "200",
    "host7": "rack:7 Élan",
    "host8": "",
    "leaf1": "MF0;leaf1:MQM9700/U1",
}

WORDS = """
node1 NODE1 node1.example.org NODE1.example.NET node1.example.com node4 node4.example.org node mt4129
node1:1 node1/1 node4:2 node4:0 node4:+1 node4:300 node4: :1 rack:7 rack:7:1 leaf1 LEAF1.ib leaf1:0 leaf1:3 leaf1/9
MF0;leaf1:MQM9700/U1:2 leaf spine1 host9 host9:1 host9:2 host10 . élan
0x0000000000100040 0X100040 0x100041 100041 0000000000100041 0000:0000:0010:0041 0000:0000:0010:0040:1
H-0000000000100040 h-0000000000100040 H-100040 H-0x0000000000100040 S-0000000000200001 S-0000000000200001:4
R-0000000000200001 0x2C90300F9BFA1 2c90300f9bfa1 0002:c903:00f9:bfa1 0x10000000000100040 0x 00041
0 4 +4 04 0x4 4:1 16 17 19 20 0x11 36 40 40:2 49152 65536 0000000000000004 1e1 0b100 4.0
"""
NAMES = [*WORDS.split(), *filter(None, DESCRIPTIONS.values()), " node4 ", "node4 :1"]


class Search(MapCase):
    def fabric(self):
        snapshot = self.tree(1, 3, 3)
        for number in range(1, 10):
            [port] = node(snapshot, f"host{number}")["ports"]
            port.update(lid=4 * number, guid=hex(0x100001 + 16 * number))
        node(snapshot, "leaf1")["ports"][0]["lid"] = 40
        node(snapshot, "host4")["ports"][0]["lmc"] = 2
        node(snapshot, "host5")["ports"][0]["lid"] = 0xC000
        host9 = node(snapshot, "host9")
        host9["ports"].append({"number": 2, "lid": 37, "guid": "0x0002c90300f9bfa1"})
        host9["port_count"] = 2
        for old, new in DESCRIPTIONS.items():
            node(snapshot, old)["description"] = new
        return snapshot

    def test_it_finds_what_the_command_finds(self):
        self.show(self.fabric())
        refused = 0
        for name in NAMES:
            with self.subTest(name):
                done = self.offline("show", "made.json", f"--node={name}", "--json")
                self.browser.type_into("#search", name)
                title = self.text("#results h2")
                if done.returncode:
                    self.assertRegex(done.stderr, "is in the fabric|no known port")
                    self.assertRegex(title, "^0 matches|partial")
                    refused += 1
                else:
                    nodes = json.loads(done.stdout)["nodes"]
                    names = [it["description"].strip() or it["guid"] for it in nodes]
                    self.assertCountEqual(self.names(".match"), names)
                    self.assertNotIn("partial", title)
        self.assertTrue(10 < refused < len(NAMES) / 2, refused)

    def test_a_name_with_a_port_marks_that_port(self):
        self.show(self.fabric())
        for name, port in [
            ("host9:2", "Port 2"),
            ("37", "Port 2"),
            ("leaf1:3", "Port 3"),
        ]:
            self.browser.type_into("#search", name)
            self.browser.press("Enter")
            [marked] = self.texts("#details .marked > button")
            self.assertTrue(marked.startswith(port), marked)
        self.browser.type_into("#search", "host9:3")
        self.assertIn("host9 has no known port 3", self.text("#results"))
