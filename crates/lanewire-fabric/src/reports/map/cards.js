// Drawing the nodes: a card for each switch, with its hosts inside. A tier's cards wrap, so any fabric fits the window's width.

const MAX_NAMED_HOSTS = 128;
// One card with tens of thousands of nodes takes seconds to fade.
const LOOSE_NODES_PER_CARD = 60;
const isHost = (node) => !node.tier && !node.isAggregation;
const nodeAt = new Map();

function nodeButton(node, isNamed) {
  const role = node.tier ? "switch" : node.isAggregation ? "aggregation" : `host ${node.kind}`;
  node.element = element("button", { className: `node ${role}`, tabIndex: -1 }, isNamed ? node.label : node.isAggregation && "Σ");
  node.element.classList.toggle("named", isNamed);
  node.element.classList.toggle("fault", node.faults.some((fault) => !fault.isWide));
  nodeAt.set(node.element, node);
  return node.element;
}

function drawCards() {
  const switches = nodesByName.filter((node) => node.tier);
  const members = new Map(switches.map((node) => [node, []]));
  const loose = [];
  for (const node of nodesByName) if (!node.tier) (members.get(node.home) ?? loose).push(node);
  const areNamed = nodes.filter((node) => node.home && isHost(node)).length <= MAX_NAMED_HOSTS;
  const div = (className, ...children) => element("div", { className }, children);
  const card = (node) =>
    div(
      "card",
      div("head", nodeButton(node, true), members.get(node).filter((unit) => !isHost(unit)).map((unit) => nodeButton(unit, false))),
      div("hosts", members.get(node).filter(isHost).map((host) => nodeButton(host, areNamed))),
    );
  const addTier = (title, cards) =>
    byId("tiers").append(element("section", { className: "tier" }, element("h2", {}, title), div("row", cards)));

  byId("tiers").classList.toggle("has-names", areNamed);
  for (const level of distinct(switches.map((node) => node.tier)).sort((a, b) => b - a)) {
    const peers = switches.filter((node) => node.tier === level);
    const count = counted(peers.length, "switch", "switches");
    addTier(cables.length ? `Tier ${level}: ${count}${level === 1 ? ", with their hosts" : ""}` : count, peers.map(card));
  }
  // Without a switch, only its name tells such a node from the next.
  for (const [group, noun] of [[loose.filter(isHost), "adapter"], [loose.filter((node) => !isHost(node)), "aggregation node"]]) {
    const title = counted(group.length, noun) + (cables.length ? " on no switch" : "");
    const buttons = group.map((node) => nodeButton(node, true));
    const cards = [];
    while (buttons.length) cards.push(div("card loose", div("hosts", buttons.splice(0, LOOSE_NODES_PER_CARD))));
    if (cards.length) addTier(title, cards);
  }
}

// Where an element is on the canvas. Measuring is slow, so the boxes are kept until the layout changes.
const boxes = new Map();
function boxOf(target) {
  if (!boxes.has(target)) {
    const [origin, { x, y, width, height }] = [byId("canvas"), target].map((each) => each.getBoundingClientRect());
    boxes.set(target, new DOMRect(x - origin.x, y - origin.y, width, height));
  }
  return boxes.get(target);
}

// Gives a class to these elements, and takes it from those that had it before.
const marked = { match: [], selected: [], lit: [] };
function mark(className, elements) {
  const kept = new Set(elements);
  for (const old of marked[className]) if (!kept.has(old)) old.classList.remove(className);
  for (const each of kept) each.classList.toggle(className, true);
  marked[className] = kept;
}

// A search or a fault fades the rest of the fabric, but never a selected node or the switch of a host that is shown.
function markNodes(found, selection) {
  const chosen = selection ? nodesOf(selection) : [];
  const isGroup = chosen.length > 2;
  const shown = [...found, ...chosen].flatMap((node) => [node, ...(node.tier ? [] : node.ports.map((port) => port.peer?.node))]);
  const lit = distinct(shown).map((node) => node.element);
  mark("match", found.map((node) => node.element));
  mark("selected", isGroup ? [] : chosen.map((node) => node.element));
  mark("lit", [...lit, ...lit.map((each) => each.closest(".card"))]);
  byId("canvas").classList.toggle("fading", found.length > 0 || (chosen.length > 0 && !selection.node));
}

// Marks each host's membership, and puts every mark into words.
function labelNodes(partition) {
  for (const node of nodes) {
    const { classList, dataset } = node.element;
    const kind = partition && isHost(node) && membership(node.endpoints, partition);
    for (const each in MEMBERSHIPS) classList.toggle(each, each === kind);
    if (kind) dataset.membership = MEMBERSHIPS[kind].short;
    else delete dataset.membership;
    const facts = joined([membershipInWords(node.endpoints, partition), ...distinct(node.faults.map((fault) => fault.kind))]);
    node.element.ariaLabel = facts ? `${node.name}\n${facts}` : node.name;
  }
}

// Names the node that has the pointer or the focus, or without a node hides the tip.
function showTip(node) {
  const [tip, canvas] = [byId("tip"), byId("canvas")];
  tip.hidden = !node;
  if (!node) return;
  tip.textContent = node.element.ariaLabel;
  const box = boxOf(node.element);
  const above = box.top - tip.offsetHeight - 8;
  tip.style.left = `${Math.max(0, Math.min(box.left, canvas.clientWidth - tip.offsetWidth - 4))}px`;
  tip.style.top = `${above >= canvas.parentNode.scrollTop ? above : box.bottom + 8}px`;
}

// Scrolls to the first of these nodes, and to the second as well if the window has room for both.
function reveal([first, second]) {
  for (const node of [second, first]) node?.element.scrollIntoView({ block: "nearest" });
}
