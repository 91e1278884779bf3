// What the panel says: the faults, a search's results, a partition's members, and the details of a selection.

const MAX_MESSAGE_IN_ROW = 200;
const MAX_MESSAGE_IN_DETAILS = 400;
const selectionAt = new WeakMap();
const portsAt = new WeakMap();

const heading = (...content) => element("h2", { tabIndex: -1 }, content);
const small = (text) => text && element("small", {}, text);
const shortened = (text, limit) => (text.length > limit ? `${text.slice(0, limit)}…` : text);
const kindsOf = (owner) => distinct(owner.faults.map((fault) => fault.kind)).join(", ");
const faultNote = (owner) => owner.faults.length > 0 && element("small", { className: "kind" }, kindsOf(owner));
const rateOf = (cable) => [cable.width, cable.speed].filter(Boolean).join(" ");
// `bdi` keeps a description from reordering the words around it.
const placeName = (node, port) => [element("bdi", {}, node.label), port?.number > 0 && ` port ${port.number}`];

// A row whose title selects something. The rest stays outside the button, where it can be copied.
function row(selection, title, ...rest) {
  const button = element("button", {}, title);
  selectionAt.set(button, selection);
  return element("li", {}, button, rest);
}

function markedRow(made) {
  made.className = "marked";
  made.ariaCurrent = "true";
  return made;
}

// A line that tells these ports' membership of whichever partition is chosen.
function membershipNote(ports) {
  const note = element("small", { className: "membership" }, membershipInWords(ports, byId("partition").value));
  portsAt.set(note, ports);
  return note;
}

function updateMembershipNotes(partition) {
  for (const note of byId("panel").querySelectorAll(".membership")) {
    note.textContent = membershipInWords(portsAt.get(note), partition);
  }
}

function portFacts(port) {
  const keys = port.pkeys?.filter((key) => key & 0x7fff).join(" ");
  const facts = [
    port.lid !== undefined && `LID ${port.lid}`,
    port.state,
    port.physical_state !== "LinkUp" && port.physical_state,
    port.cable && rateOf(port.cable),
    keys && `keys ${keys}`,
    (port.enforces_inbound || port.enforces_outbound) && "enforced",
    port.guid,
  ];
  return [faultNote(port), small(joined(facts)), small(port.errors)];
}

function faultRow(fault) {
  const title = [element("span", { className: "kind" }, fault.kind), " ", shortened(fault.message, MAX_MESSAGE_IN_ROW)];
  return row({ fault }, title, small(fault.isWide && "Most nodes have this fault, so the map does not mark it."));
}

const partRow = (fault) => row({ fault }, shortened(fault.message, MAX_MESSAGE_IN_ROW));

function placeRow({ node, port }) {
  const ports = node.endpoints.includes(port) ? [port] : node.endpoints;
  const where = node.home && element("small", {}, "on ", placeName(node.home), node.guid && ` · ${node.guid}`);
  return row({ node, port }, placeName(node, port), where || small(node.guid), faultNote(port ?? node), membershipNote(ports));
}

function bothEnds(cable) {
  const endRow = (port) => {
    const { node } = port;
    return markedRow(row({ node, port }, placeName(node, port), portFacts(port), !node.tier && membershipNote([port])));
  };
  return [element("h3", {}, "Both ends"), list(cable.ends, endRow)];
}

function nodeDetails({ node, port: chosen }) {
  const portRow = (port) => {
    const { peer, cable } = port;
    const target = cable?.faults.length ? { cable } : peer ? { node: peer.node, port: peer } : { node, port };
    const title = [`Port ${port.number}`, peer && [" to ", placeName(peer.node, peer)]];
    // A switch's port tells of the host behind it, and a host's port of itself if the host has several.
    const member = node.tier ? peer && !peer.node.tier && peer : node.ports.length > 1 && port;
    const farErrors = small(peer?.errors && `at the other end: ${peer.errors}`);
    const made = row(target, title, portFacts(port), farErrors, member && membershipNote([member]));
    return port === chosen ? markedRow(made) : made;
  };
  const rank = (port) => (port === chosen ? 0 : port.faults.length ? 1 : 2);
  const kind = node.isAggregation ? ["aggregation node", node.home && [" of ", placeName(node.home)]] : node.kind;
  return [
    heading(element("bdi", {}, node.name)),
    element("p", {}, kind, node.guid && ` · ${node.guid}`, membershipNote(node.endpoints)),
    list((node.tier && chosen?.number ? chosen : node).faults, faultRow),
    node.ports.length ? list([...node.ports].sort((a, b) => rank(a) - rank(b)), portRow) : element("p", {}, "The file lists no ports."),
  ];
}

function faultDetails({ kind, message, cables, places, parts }) {
  const isLong = message.length > MAX_MESSAGE_IN_DETAILS;
  const titled = (noun, items, makeRow) => [element("h3", {}, counted(items.length, noun)), list(items, makeRow)];
  function subjects() {
    if (parts.length) return titled("fault", parts, partRow);
    if (cables.length === 1) return bothEnds(cables[0]);
    return places.length > 0 && titled(places[0].port ? "port" : "node", places, placeRow);
  }
  return [
    heading(element("span", { className: "kind" }, kind)),
    element("p", { className: "message" }, shortened(message, MAX_MESSAGE_IN_DETAILS)),
    isLong && element("details", {}, element("summary", {}, "The whole message"), message),
    subjects(),
  ];
}

function detailsView(selection) {
  const { node, cable, fault } = selection;
  if (cable) return element("div", {}, heading(`Cable ${rateOf(cable)}`), bothEnds(cable), list(cable.faults, faultRow));
  return element("div", {}, node ? nodeDetails(selection) : faultDetails(fault));
}

function resultsView({ matches, similar, problem, isPartial }) {
  const noun = isPartial && matches.length ? "partial match" : "match";
  const isWhole = cables.length > 0 && !fabric.partial;
  const hint = isWhole ? "A host whose link is down does not appear in the fabric." : "The file may show only a part of the fabric.";
  const advice = problem || (!matches.length && hint);
  return element(
    "div",
    {},
    heading(counted(matches.length, noun, `${noun}es`)),
    advice && element("p", {}, advice),
    Object.assign(list(matches, placeRow), { id: "matches" }),
    similar.length > 0 && [element("h3", {}, counted(similar.length, "partial match", "partial matches")), list(similar, placeRow)],
  );
}

function membersView(partition) {
  const groups = { full: [], limited: [], outside: [], unknown: [] };
  for (const node of nodesByName) {
    for (const port of node.endpoints) groups[membership([port], partition)].push({ node, port });
  }
  const titles = {
    full: (count) => counted(count, "full member"),
    limited: (count) => counted(count, "limited member"),
    outside: (count) => counted(count, "port that is not a member", "ports that are not members"),
    unknown: (count) => `${counted(count, "port")} without a key table`,
  };
  const group = ([kind, places]) =>
    places.length > 0 && element("details", {}, element("summary", {}, titles[kind](places.length)), list(places, placeRow));
  return element("div", {}, heading(`Partition ${partition}`), Object.entries(groups).map(group));
}

function faultCount() {
  const count = faults.flatMap(singlesOf).length;
  return count ? counted(count, "fault") + (count > faults.length ? ", grouped" : "") : "No faults";
}

function faultsView() {
  const minorTitle = element("summary", {}, `Error counts below the thresholds (${minorErrors.length.toLocaleString("en")})`);
  return element(
    "div",
    {},
    heading(faultCount()),
    list(faults, faultRow),
    minorErrors.length > 0 && element("details", {}, minorTitle, list(minorErrors, partRow)),
    notes.map((note) => element("p", {}, `Note: ${note}.`)),
  );
}
