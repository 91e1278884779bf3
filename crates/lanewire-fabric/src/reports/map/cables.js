// Drawing the cables. Sound ones lie behind the cards. Faulty and selected ones lie above them and end in dots, so that
// they can be followed past other cards.

const MAX_DRAWN_CABLES = 5000;
const MAX_BOLD_CABLES = 24;
const cableAt = new WeakMap();

// A node's place in a card stands for its cable to that switch.
const leavesCard = ({ ends: [a, b] }) => a.node.home !== b.node && b.node.home !== a.node;

function shape(tag, attributes, ...children) {
  const made = document.createElementNS(byId("above").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// Where a cable meets a port's node, and whether it leaves upwards (-1) or downwards (1). A switch's ports are spread
// along its edge, which keeps parallel cables apart.
function anchor({ node, number, peer }) {
  const [own, other] = [node, peer.node].map((each) => boxOf(each.element));
  const direction = other.top > own.bottom ? 1 : -1;
  const box = node.tier > peer.node.tier && peer.node.tier && direction > 0 ? boxOf(node.element.closest(".card")) : own;
  const share = node.tier ? Math.min(number / (node.port_count + 1), 1) : 0.5;
  return { x: Math.round(box.left + box.width * share), y: Math.round(direction > 0 ? box.bottom : box.top), direction };
}

// A cable between two nodes of one row arches over the nodes between them, and parallel ones do so at different heights.
function course(cable) {
  const [a, b] = cable.ends.map(anchor);
  if (a.direction !== b.direction) return `M${a.x} ${a.y}L${b.x} ${b.y}`;
  const rise = 14 + 4 * (cable.ends[0].number % 5);
  return `M${a.x} ${a.y}C${a.x} ${a.y - rise} ${b.x} ${b.y - rise} ${b.x} ${b.y}`;
}

// The group is one path, as a browser is slow with thousands.
function bundle(group, className) {
  const isBold = group.length <= MAX_BOLD_CABLES;
  const line = group.map(course).join("");
  const ends = group.flatMap((cable) => cable.ends.map(anchor)).map(({ x, y }) => `M${x} ${y}h0`).join("");
  const parts = isBold && /fault|selected/.test(className) ? { halo: line, line, rims: ends, ends } : { line, ends };
  const paths = Object.entries(parts).map(([part, d]) => shape("path", { class: part, d }));
  return shape("g", { class: `cable ${className}${isBold ? "" : " many"}` }, ...paths);
}

function portLabel(port) {
  const { x, y, direction } = anchor(port);
  return shape("text", { x: Math.max(x, 28), y: y + 13 * direction }, `port ${port.number}`);
}

// The faulty cables, those of the smallest faults first: one bad cable must stand out beside hundreds that are alike.
const faultyCables = { bold: [], thin: [] };
for (const fault of [...faults].sort((a, b) => a.cables.length - b.cables.length)) {
  const drawn = fault.cables.filter(leavesCard);
  const group = faultyCables.bold.length + drawn.length <= MAX_BOLD_CABLES ? "bold" : "thin";
  for (const cable of drawn) faultyCables[group].push(cable);
}

// The targets for clicks lie behind the cards too, so that a cable never takes a click from a node.
function drawCablesBehind() {
  const drawn = cables.filter(leavesCard);
  const plain = drawn.length <= MAX_DRAWN_CABLES ? drawn : [];
  byId("undrawn").hidden = plain === drawn;
  const targets = [...faultyCables.bold, ...faultyCables.thin].slice(0, MAX_DRAWN_CABLES).reverse().map((cable) => {
    const target = shape("path", { class: "target", d: course(cable) });
    cableAt.set(target, cable);
    return target;
  });
  const strength = Math.min(0.8, 5 / Math.sqrt(plain.length));
  const lines = shape("path", { class: "plain", "stroke-opacity": strength, d: plain.map(course).join("") });
  byId("behind").replaceChildren(lines, ...targets);
}

function drawCablesAbove(selection) {
  const chosen = selection ? cablesOf(selection).filter(leavesCard) : [];
  const isChosen = new Set(chosen);
  const others = (group) => group.filter((cable) => !isChosen.has(cable));
  const isSingle = chosen.length === 1;
  const emphasis = isSingle ? "selected" : "attached";
  const groups = [
    [others(faultyCables.thin), "other fault many"],
    [chosen.filter((cable) => !cable.faults.length), emphasis],
    [others(faultyCables.bold), "other fault"],
    [chosen.filter((cable) => cable.faults.length), `fault ${emphasis}`],
  ];
  byId("above").replaceChildren(
    ...groups.filter(([group]) => group.length).map(([group, className]) => bundle(group, className)),
    ...(isSingle ? chosen[0].ends.map(portLabel) : []),
  );
}
