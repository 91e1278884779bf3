// The page's state, and what the user's actions do to it.

// The selections that led to the current one, which is the last. Each has its `view`, the element that it was made from
// (`origin`), and the panel's `scrollTop` at that time.
const trail = [];
let found = [];
// The results give way to a selection that is made after the search.
let showsResults = false;

const currentSelection = () => trail.at(-1)?.selection;
const topHeading = () => byId("panel").querySelector("section:not([hidden]) h2");

function render() {
  const { view, selection } = trail.at(-1) ?? {};
  if (view !== byId("details").firstChild) byId("details").replaceChildren(view ?? "");
  byId("details").hidden = !view;
  byId("results").hidden = !showsResults;
  byId("back").hidden = !view;
  byId("clear").hidden = !view && !showsResults;
  byId("fold").textContent = showsResults ? "Results" : view ? "Details" : faultCount();
  byId("status").textContent = topHeading().textContent;
  updateMembershipNotes(byId("partition").value);
  markNodes(found, selection);
  drawCablesAbove(selection);
}

// Only a phone's panel folds.
function unfold(isOpen = true) {
  document.body.classList.toggle("unfolded", isOpen);
  byId("fold").ariaExpanded = isOpen;
}

function select(selection, origin) {
  const { scrollTop } = byId("panel");
  if (!byId("details").contains(origin)) trail.length = 0;
  trail.push({ selection, view: detailsView(selection), origin, scrollTop: byId("panel").contains(origin) ? scrollTop : 0 });
  showsResults = false;
  unfold();
  render();
  byId("panel").scrollTop = 0;
  if (!nodeAt.has(origin)) byId("details").querySelector("h2").focus({ preventScroll: true });
  const chosen = nodesOf(selection);
  setTabStop(chosen[0]);
  if (origin) reveal(chosen);
}

// Undoes the last selections, and returns the focus to where the first of them was made.
function goBack(count) {
  const [{ origin, scrollTop }] = trail.splice(-count);
  const hadFocus = document.activeElement.matches("aside *");
  showsResults = !trail.length && byId("search").value.trim() !== "";
  if (!trail.length && !showsResults && !byId("panel").contains(origin)) unfold(false);
  render();
  byId("panel").scrollTop = scrollTop;
  if (hadFocus) focusOn(origin?.isConnected ? origin : topHeading());
  if (trail.length) reveal(nodesOf(currentSelection()));
}

function applySearch() {
  const text = byId("search").value.trim();
  const outcome = text && search(text);
  found = outcome ? distinct(outcome.matches.map(({ node }) => node)) : [];
  showsResults = Boolean(outcome);
  byId("results").replaceChildren(outcome && resultsView(outcome));
  unfold(showsResults || trail.length > 0);
  render();
  byId("panel").scrollTop = 0;
  reveal(found.slice(0, 1));
  setTabStop(found[0]);
}

function applyPartition() {
  const partition = byId("partition").value;
  document.body.classList.toggle("has-partition", partition !== "");
  byId("members").replaceChildren(...(partition ? [membersView(partition)] : []));
  labelNodes(partition);
  updateMembershipNotes(partition);
  redraw();
}

function redraw() {
  boxes.clear();
  showTip(null);
  drawCablesBehind();
  drawCablesAbove(currentSelection());
}

function clearSearch() {
  const hadFocus = byId("results").contains(document.activeElement);
  byId("search").value = "";
  applySearch();
  if (hadFocus) byId("search").focus();
  remember();
}

function clearAll() {
  trail.length = 0;
  clearSearch();
}

// The history entry keeps the search and the partition, for a reload and for the way back to this page.
function remember() {
  history.replaceState({ search: byId("search").value, partition: byId("partition").value }, "");
}

function focusFaults() {
  unfold();
  byId("faults").scrollIntoView();
  focusOn(byId("faults").querySelector("div > ul button") ?? byId("faults").querySelector("h2"));
}

function enterResults(mayOpen) {
  applySearch();
  const rows = byId("results").querySelectorAll("#matches button");
  if (mayOpen && rows.length === 1) select(selectionAt.get(rows[0]), byId("search"));
  else focusOn(rows[0]);
}

function actionFor({ key, target }) {
  if (key === "Escape") return showsResults ? clearSearch : () => trail.length && goBack(trail.length);
  if (target === byId("search")) return { Enter: () => enterResults(true), ArrowDown: () => enterResults(false) }[key];
  const next = step(target, key);
  if (next) return () => focusOn(next);
  return {
    "/": () => (byId("search").focus(), byId("search").select()),
    f: focusFaults,
    d: () => (unfold(), focusOn(byId("details").querySelector("h2") ?? topHeading())),
    m: () => focusOn(tabStop?.element),
    p: () => byId("partition").focus(),
    Backspace: () => trail.length && goBack(1),
  }[key];
}

function describe() {
  const count = (kind) => nodes.filter((node) => node.kind === kind).length;
  const units = nodes.filter((node) => node.isAggregation).length;
  byId("summary").textContent = joined([
    counted(count("adapter"), "adapter") + (units ? `, including ${counted(units, "aggregation node")}` : ""),
    counted(count("switch"), "switch", "switches"),
    count("router") > 0 && counted(count("router"), "router"),
    counted(cables.length, "link"),
    fabric.taken && `scanned ${new Date(fabric.taken * 1000).toLocaleString()}`,
  ]);
  byId("aggregation").hidden = !units;
  for (const { pkey, full, limited } of fabric.partitions) {
    byId("partition").append(element("option", { value: pkey }, `${pkey}: ${full} full, ${limited} limited`));
  }
  if (!fabric.partitions.length) {
    byId("partition").disabled = true;
    byId("partition").options[0].textContent = "No key tables";
  }
  byId("faults").append(faultsView());
}

function listen() {
  document.onkeydown = (event) => {
    const action = !(event.ctrlKey || event.altKey || event.metaKey || event.isComposing) && actionFor(event);
    if (!action) return;
    event.preventDefault();
    action();
  };
  byId("search").oninput = () => (applySearch(), remember());
  byId("partition").onchange = () => (applyPartition(), remember());
  byId("back").onclick = () => goBack(1);
  byId("clear").onclick = () => (clearAll(), focusOn(topHeading()));
  byId("fold").onclick = () => unfold(!document.body.classList.contains("unfolded"));
  byId("panel").onclick = ({ target }) => {
    const button = target.closest("button");
    if (selectionAt.has(button)) select(selectionAt.get(button), button);
  };
  byId("canvas").onclick = ({ target }) => {
    if (nodeAt.has(target)) select({ node: nodeAt.get(target) }, target);
    else if (cableAt.has(target)) select({ cable: cableAt.get(target) }, null);
    // A click that just misses a host is not meant for the background.
    else if (!target.closest(".card")) clearAll();
  };
  byId("tiers").onpointerover = ({ target, pointerType }) => showTip(pointerType !== "touch" && nodeAt.get(target));
  byId("tiers").onpointerleave = () => showTip(null);
  byId("tiers").addEventListener("focusout", () => showTip(null));
  byId("tiers").addEventListener("focusin", ({ target }) => {
    setTabStop(nodeAt.get(target));
    if (target.matches(":focus-visible")) requestAnimationFrame(() => showTip(nodeAt.get(document.activeElement)));
  });
  new ResizeObserver(redraw).observe(byId("canvas"));
}

describe();
drawCards();
setTabStop(nodeAt.get(byId("tiers").querySelector(".node")));
byId("search").value = history.state?.search ?? "";
if (fabric.partitions.some(({ pkey }) => pkey === history.state?.partition)) byId("partition").value = history.state.partition;
applyPartition();
applySearch();
listen();
