// Moving the focus with the arrow keys. The map and each list are one stop for the Tab key.

// The node at which the Tab key enters the map.
let tabStop = null;
function setTabStop(node) {
  if (tabStop) tabStop.element.tabIndex = -1;
  tabStop = node ?? tabStop;
  if (tabStop) tabStop.element.tabIndex = 0;
}

function focusOn(target) {
  target?.focus({ preventScroll: true });
  target?.scrollIntoView({ block: "nearest" });
}

// The nearest of these elements above (-1) or below (1) another. Straight ahead counts as nearer than aside.
function nearest(from, candidates, direction) {
  const own = boxOf(from);
  const middle = (box) => box.left + box.width / 2;
  let [best, shortest] = [undefined, Infinity];
  for (const candidate of candidates) {
    const box = boxOf(candidate);
    const ahead = direction > 0 ? box.top - own.bottom : own.top - box.bottom;
    const aside = Math.max(0, box.left - own.right, own.left - box.right);
    const distance = ahead + 4 * aside + Math.abs(middle(box) - middle(own)) / 100;
    if (ahead > -4 && distance < shortest) [best, shortest] = [candidate, distance];
  }
  return best;
}

function stepOnMap(from, key) {
  const all = (selector) => [...byId("tiers").querySelectorAll(selector)];
  const alike = () => all(from.matches(".switch") ? ".switch" : ".node:not(.switch)");
  const beside = (offset, row = alike()) => row[row.indexOf(from) + offset];
  const steps = {
    ArrowLeft: () => beside(-1),
    ArrowRight: () => beside(1),
    ArrowUp: () => nearest(from, all(".node"), -1),
    ArrowDown: () => nearest(from, all(".node"), 1),
    PageUp: () => nearest(from, all(".switch"), -1),
    PageDown: () => nearest(from, all(".switch"), 1),
    Home: () => alike()[0],
    End: () => alike().at(-1),
  };
  return steps[key] && (steps[key]() ?? from);
}

function stepInPanel(from, key) {
  const ROWS_PER_PAGE = 10;
  const isShown = (each) => each.matches("summary") || !each.closest("details:not([open])");
  const stops = [...from.closest("section").querySelectorAll("h2, button, summary")].filter(isShown);
  const offsets = { ArrowUp: -1, ArrowDown: 1, PageUp: -ROWS_PER_PAGE, PageDown: ROWS_PER_PAGE, Home: -Infinity, End: Infinity };
  return offsets[key] && stops[Math.max(0, Math.min(stops.indexOf(from) + offsets[key], stops.length - 1))];
}

// Where a key moves the focus from an element, if it does.
function step(from, key) {
  if (nodeAt.has(from)) return stepOnMap(from, key);
  if (from.matches("#panel section *")) return stepInPanel(from, key);
}
