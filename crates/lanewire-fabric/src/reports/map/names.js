// Finding nodes and ports by name. `find` follows `Snapshot::find`, and a system test compares the two.

const without0x = (text) => text.replace(/^0x/i, "");
const asciiLowerCase = (text) => text.replace(/[A-Z]+/g, (letters) => letters.toLowerCase());
const withoutDomain = (host) => host.split(".")[0].toLowerCase();
const nodesWhere = (test) => nodesByName.filter(test).map((node) => ({ node }));
const portsWhere = (test) => nodesByName.flatMap((node) => node.endpoints.filter(test).map((port) => ({ node, port })));

function findLid(lid) {
  return portsWhere((port) => port.lid > 0 && port.lid < 0xc000 && lid >= port.lid && lid < port.lid + 2 ** (port.lmc ?? 0));
}

function findGuid(text) {
  const digits = /^\+?0*([0-9a-f]{1,16})$/i.exec(without0x(text).replaceAll(":", ""))?.[1];
  if (!digits) return [];
  const guid = "0x" + digits.toLowerCase().padStart(16, "0");
  const ports = portsWhere((port) => port.guid === guid);
  return ports.length ? ports : nodesWhere((node) => node.guid === guid);
}

function findAddress(name) {
  const digits = name.replace(/^[HSR]-/, "");
  const isLong = without0x(digits).replaceAll(":", "").length === 16;
  const number = /^(\+?\d+|0x\+?[0-9a-f]+)$/i.test(name) ? Number(name.replace("+", "")) : Infinity;
  if (number <= 0xffff && !isLong) return findLid(number);
  return isLong || /^0x/i.test(name) ? findGuid(digits) : [];
}

function findWhole(name) {
  const [lowerCase, host, hasDomain] = [asciiLowerCase(name), withoutDomain(name), name.includes(".")];
  const searches = [
    () => findAddress(name),
    () => nodesWhere((node) => node.description.trim() === name),
    () => nodesWhere((node) => node.shortName.length === name.length && asciiLowerCase(node.shortName) === lowerCase),
    () => nodesWhere((node) => node.shortName.includes(".") !== hasDomain && withoutDomain(node.shortName) === host),
    () => (name.length > 5 ? findGuid(name) : []),
  ];
  for (const search of name ? searches : []) {
    const places = search();
    if (places.length) return places;
  }
  return [];
}

// The places that the command finds for a name, and the `problem` if only the port is wrong.
function find(name) {
  const whole = findWhole(name);
  const [, host, number] = /^(.*)[:/]\+?(\d+)$/s.exec(name) ?? [];
  if (whole.length || !host) return { places: whole };
  const named = findWhole(host).map(({ node }) => ({ node, port: portOf(node, Number(number)) }));
  const places = named.filter(({ port }) => port);
  return { places, problem: named.length && !places.length && `${host} has no known port ${number}.` };
}

// The `matches` are what the command finds. Nodes whose description or GUID only contains the text are `similar`,
// and count as the matches if the command finds nothing.
function search(text) {
  const lid = /^lid\s*(\d+|0x[0-9a-f]+)$/i.exec(text)?.[1];
  const { places, problem } = find(text);
  const exact = places.length || !lid ? places : findLid(Number(lid));
  const taken = new Set(exact.map(({ node }) => node));
  const part = text.toLowerCase();
  const digits = part.replace(/^(0x|[hsr]-)|:/g, "");
  const hasDigits = ({ guid }) => guid?.includes(digits);
  const contains = (node) =>
    node.name.toLowerCase().includes(part) || (digits.length > 4 && (hasDigits(node) || node.endpoints.some(hasDigits)));
  const similar = nodesWhere((node) => !taken.has(node) && contains(node));
  return exact.length ? { matches: exact, similar } : { matches: similar, similar: [], problem, isPartial: true };
}
