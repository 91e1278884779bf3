// The page's data, as nodes, ports, cables and faults that refer to each other.

const { fabric, check, roles } = JSON.parse(byId("data").textContent);
const { nodes, links: cables } = fabric;
const collator = new Intl.Collator("en", { numeric: true });
const distinct = (items) => [...new Set(items)].filter(Boolean);
const portOf = (node, number) => node.ports.find((port) => port.number === number);

nodes.forEach((node, index) => {
  const { tier, short_name: shortName, is_aggregation: isAggregation, errors } = roles[index];
  const name = node.description.trim() || node.guid || `node ${index}`;
  const label = (name.startsWith("MF0;") && shortName) || name;
  Object.assign(node, { name, label, shortName, tier, isAggregation, faults: [] });
  for (const port of node.ports) Object.assign(port, { node, faults: [], errors: errors?.[port.number] });
  // The ports at which traffic starts and ends.
  node.endpoints = node.ports.filter((port) => !tier || port.number === 0);
});
const nodesByName = [...nodes].sort((a, b) => collator.compare(a.name, b.name));

for (const cable of cables) {
  cable.ends = cable.ends.map((end) => portOf(nodes[end.node], end.port));
  cable.ends.forEach((port, side) => Object.assign(port, { cable, peer: cable.ends[1 - side] }));
  cable.faults = [];
}

// A node that is no switch is drawn in the card of its first switch, which is its home.
for (const node of nodes) {
  if (!node.tier) node.home = node.ports.find((port) => port.peer?.node.tier)?.peer.node;
}

// The only reader of what `check` reports. A place is a node, with a port unless the whole node is meant. A group of
// faults that are alike has each of them as a part.
function readFault({ kind, message, places: indices, parts = [] }) {
  const places = indices.map(({ node, port }) => ({ node: nodes[node], port: portOf(nodes[node], port) }));
  const isAboutCables = /-link$|^stuck-port$|^port-errors$/.test(kind);
  const cables = isAboutCables ? distinct(places.map(({ port }) => port?.cable)) : [];
  return { kind, message, places, cables, parts: parts.map(readFault) };
}
const { notes } = check;
const faults = check.faults.map(readFault);
const minorErrors = (check.minor ?? []).map(readFault);
const singlesOf = (fault) => (fault.parts.length ? fault.parts : [fault]);

// A node, port or cable gets its own part of a group, or the whole group if it is in several parts.
for (const fault of faults) {
  const shares = new Map();
  for (const part of singlesOf(fault)) {
    for (const owner of distinct([...part.places.flatMap(({ node, port }) => [node, port]), ...part.cables])) {
      shares.set(owner, shares.has(owner) ? fault : part);
    }
  }
  shares.forEach((share, owner) => owner.faults.push(share));
}

// A fault of a partition that most of a large fabric has would hide all other marks, so it marks no node.
const MAX_MARKS_OF_WIDE_FAULT = 24;
for (const fault of faults) {
  const count = distinct(fault.places.map(({ node }) => node)).length;
  const isWide = /key$|member/.test(fault.kind) && count > Math.max(MAX_MARKS_OF_WIDE_FAULT, nodes.length / 2);
  for (const each of [fault, ...fault.parts]) each.isWide = isWide;
}

const MEMBERSHIPS = {
  full: { short: "full", words: "full member of" },
  limited: { short: "limited", words: "limited member of" },
  outside: { short: "none", words: "not a member of" },
  unknown: { short: "?", words: "no key table to check for" },
};

// The best membership that any of these ports has in a partition, which is given as text such as "0x0010".
function membership(ports, partition) {
  const keys = ports.flatMap((port) => port.pkeys ?? []).filter((key) => (key & 0x7fff) === Number(partition));
  if (keys.length) return keys.some((key) => key & 0x8000) ? "full" : "limited";
  return ports.some((port) => port.pkeys) ? "outside" : "unknown";
}

const membershipInWords = (ports, partition) =>
  partition && `${MEMBERSHIPS[membership(ports, partition)].words} ${partition}`;

// A selection is a place, a `cable` or a `fault`. These are its cables and its nodes.
const cablesOf = ({ fault, cable, node, port }) =>
  fault?.cables ?? distinct(node ? (port ? [port] : node.ports).map((port) => port.cable) : [cable]);
const nodesOf = (selection) =>
  selection.node
    ? [selection.node]
    : distinct([...(selection.fault?.places ?? []), ...cablesOf(selection).flatMap((cable) => cable.ends)].map(({ node }) => node));
