"use strict";
// Descriptions are other people's text, so everything here goes into the page as text nodes, never as markup.

const byId = (id) => document.getElementById(id);
const { fabric, check, tiers } = JSON.parse(byId("data").textContent);
const { nodes, links } = fabric;
const MAX_NAMED_HOSTS = 128;
const MAX_DRAWN_CABLES = 5000;
const MAX_LISTED = 200;
const collator = new Intl.Collator("en", { numeric: true });
const byName = (a, b) => collator.compare(a.name, b.name);
const counted = (count, one, many = one + "s") => `${count.toLocaleString("en")} ${count === 1 ? one : many}`;
let selected = null;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) made.append(child);
  return made;
}

function prepare() {
  nodes.forEach((node, index) => {
    const name = node.description.trim() || node.guid || `node ${index}`;
    const guids = [node.guid, ...node.ports.map((port) => port.guid)].filter(Boolean);
    Object.assign(node, { name, guids, tier: tiers[index], cables: new Map(), faults: new Set(), hosts: [] });
  });
  for (const link of links) {
    link.ends.forEach((end, side) => nodes[end.node].cables.set(end.port, { link, peer: link.ends[1 - side] }));
  }
  for (const fault of check.faults) {
    for (const place of fault.places) nodes[place.node].faults.add(fault);
    if (/-link$|^stuck-port$/.test(fault.kind)) {
      const cable = nodes[fault.places[0].node].cables.get(fault.places[0].port);
      if (cable) cable.link.isFaulty = true;
    }
  }
}

function button(node, isNamed) {
  const label = node.name.replace(/^MF0;([^:]+):.*/, "$1");
  const made = element("button", { title: node.name, ariaLabel: node.name, onclick: () => select(node) });
  made.className = `node ${node.tier ? "switch" : "host " + node.kind}`;
  made.classList.toggle("fault", node.faults.size > 0);
  if (isNamed) {
    made.classList.add("named");
    made.append(label);
  }
  return (node.element = made);
}

// Each host sits in the card of its first switch, and a tier's cards wrap, so that any size fits the window's width.
function drawTiers() {
  const hosts = nodes.filter((node) => !node.tier).sort(byName);
  const switches = nodes.filter((node) => node.tier).sort(byName);
  const loose = [];
  for (const host of hosts) {
    host.home = [...host.cables.values()].map(({ peer }) => nodes[peer.node]).find((peer) => peer.tier);
    (host.home?.hosts ?? loose).push(host);
  }
  const areNamed = hosts.length <= MAX_NAMED_HOSTS;
  const card = (head, members) =>
    element("div", { className: "card" }, head, element("div", { className: "hosts" }, members.map((host) => button(host, areNamed))));
  const tier = (title, cards) =>
    element("section", { className: "tier" }, element("h2", {}, title), element("div", { className: "row" }, cards));
  byId("tiers").style.setProperty("--card", areNamed ? "140px" : "120px");
  for (const level of [...new Set(switches.map((node) => node.tier))].sort((a, b) => b - a)) {
    const members = switches.filter((node) => node.tier === level);
    const title = `Tier ${level}: ${counted(members.length, "switch", "switches")}${level === 1 ? ", with their hosts" : ""}`;
    byId("tiers").append(tier(title, members.map((node) => card(button(node, true), node.hosts))));
  }
  if (loose.length) byId("tiers").append(tier("On no switch", loose.map((host) => card([], [host]))));
}

function drawCables() {
  const origin = byId("canvas").getBoundingClientRect();
  const point = (node, other) => {
    const box = node.element.getBoundingClientRect();
    return `${box.left + box.width / 2 - origin.left} ${(node.tier > other.tier ? box.bottom : box.top) - origin.top}`;
  };
  const pairOf = (link) => link.ends.map((end) => nodes[end.node]);
  const path = (className, chosen) => {
    const made = document.createElementNS(byId("cables").namespaceURI, "path");
    made.setAttribute("class", className);
    made.setAttribute("d", chosen.map(pairOf).map(([a, b]) => `M${point(a, b)}L${point(b, a)}`).join(""));
    return made;
  };
  // A host's place in a card stands for its cable to that switch.
  const visible = links.filter((link) => pairOf(link).every((node, side, pair) => node.home !== pair[1 - side]));
  const plain = visible.length <= MAX_DRAWN_CABLES ? visible : [];
  byId("cables").style.setProperty("--strength", plain.length > 200 ? 0.18 : 0.8);
  byId("cables").replaceChildren(
    path("plain", plain),
    path("selected", visible.filter((link) => pairOf(link).includes(selected))),
    path("fault", visible.filter((link) => link.isFaulty)),
  );
}

function list(items, row) {
  const made = element("ul", {}, items.slice(0, MAX_LISTED).map((item) => element("li", {}, row(item))));
  if (items.length > MAX_LISTED) {
    const showAll = () => made.replaceWith(element("ul", {}, items.map((item) => element("li", {}, row(item)))));
    made.append(element("li", {}, element("button", { onclick: showAll }, `Show all ${items.length}`)));
  }
  return made;
}

const jump = (node, ...content) => element(node ? "button" : "div", { onclick: () => node && select(node) }, ...content);
const faultRow = (fault) => jump(nodes[fault.places[0]?.node], element("b", {}, fault.kind + " "), fault.message);

function portRow(node, port) {
  const cable = node.cables.get(port.number);
  const peer = cable && nodes[cable.peer.node];
  const keys = port.pkeys?.filter((key) => key & 0x7fff).join(" ");
  const facts = [
    port.lid !== undefined && `LID ${port.lid}`,
    port.state,
    cable && [cable.link.width, cable.link.speed].filter(Boolean).join(" "),
    keys && `keys ${keys}`,
    (port.enforces_inbound || port.enforces_outbound) && "enforced",
    port.guid,
  ];
  const title = `Port ${port.number}` + (peer ? ` to ${peer.name} port ${cable.peer.port}` : "");
  return jump(peer, title, element("small", {}, facts.filter(Boolean).join(" · ")));
}

function select(node) {
  selected?.element.classList.remove("selected");
  selected = node;
  node.element.classList.add("selected");
  node.element.scrollIntoView({ block: "nearest" });
  byId("details").replaceChildren(
    element("h2", {}, node.name),
    element("p", {}, [node.kind, node.guid].filter(Boolean).join(" · ")),
    list([...node.faults], faultRow),
    list(node.ports, (port) => portRow(node, port)),
  );
  byId("details").scrollIntoView({ block: "nearest" });
  drawCables();
}

function search() {
  const wanted = byId("search").value.trim().toLowerCase();
  const digits = wanted.replace(/^0x|:/g, "");
  const lid = Number(wanted.replace(/^lid\s*/, ""));
  const hasLid = (port) => port.lid > 0 && lid >= port.lid && lid < port.lid + 2 ** (port.lmc ?? 0);
  const isExact = (node) => node.name.toLowerCase().split(" ")[0] === wanted || node.ports.some(hasLid);
  const matches = (node) =>
    isExact(node) || node.name.toLowerCase().includes(wanted) || (digits.length > 4 && node.guids.some((guid) => guid.includes(digits)));
  const found = wanted ? nodes.filter(matches).sort((a, b) => isExact(b) - isExact(a) || byName(a, b)) : [];
  const marked = new Set(found);
  for (const node of nodes) node.element.classList.toggle("match", marked.has(node));
  byId("tiers").classList.toggle("searching", wanted !== "");
  byId("results").replaceChildren();
  if (wanted) {
    byId("results").append(element("h2", {}, counted(found.length, "match", "matches")), list(found, (node) => jump(node, node.name)));
  }
  found[0]?.element.scrollIntoView({ block: "nearest" });
  return found;
}

function filter() {
  const partition = Number(byId("partition").value);
  for (const node of nodes.filter((node) => !node.tier)) {
    const keys = node.ports.flatMap((port) => port.pkeys ?? []).filter((key) => (key & 0x7fff) === partition);
    node.element.classList.toggle("outside", partition > 0 && keys.length === 0);
    node.element.classList.toggle("limited", partition > 0 && keys.length > 0 && !keys.some((key) => key & 0x8000));
  }
}

function describe() {
  const count = (kind) => nodes.filter((node) => node.kind === kind).length;
  byId("summary").textContent = [
    counted(count("adapter"), "adapter"),
    counted(count("switch"), "switch", "switches"),
    count("router") > 0 && counted(count("router"), "router"),
    counted(links.length, "link"),
    fabric.taken && `scanned ${new Date(fabric.taken * 1000).toLocaleString()}`,
  ].filter(Boolean).join(" · ");
  for (const { pkey, full, limited } of fabric.partitions) {
    byId("partition").append(element("option", { value: pkey }, `${pkey}: ${full} full, ${limited} limited`));
  }
  if (!fabric.partitions.length) {
    byId("partition").disabled = true;
    byId("partition").options[0].textContent = "No key tables";
  }
  byId("faults").append(
    element("h2", {}, check.faults.length ? counted(check.faults.length, "fault") : "No faults"),
    list(check.faults, faultRow),
    ...check.notes.map((note) => element("p", {}, `Note: ${note}.`)),
  );
}

prepare();
describe();
drawTiers();
new ResizeObserver(drawCables).observe(byId("canvas"));
byId("search").oninput = search;
byId("search").onkeydown = (event) => {
  const [first] = event.key === "Enter" ? search() : [];
  if (first) select(first);
};
byId("partition").onchange = filter;
