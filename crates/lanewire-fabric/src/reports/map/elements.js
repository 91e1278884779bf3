// Making elements. Descriptions are other people's text, so they enter the page as text nodes, never as markup.

const byId = (id) => document.getElementById(id);
const counted = (count, one, many = one + "s") => `${count.toLocaleString("en")} ${count === 1 ? one : many}`;
const joined = (parts) => parts.filter(Boolean).join(" · ");

// A child may be a list, and one that is false or empty is left out.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat(Infinity)) if (child) made.append(child);
  return made;
}

// A list is one stop for the Tab key, however long it is. It grows on request.
function list(items, makeRow) {
  const [FIRST_ROWS, MORE_ROWS] = [200, 2000];
  const made = element("ul", {});
  function grow(count) {
    const start = made.children.length;
    const rows = items.slice(start, start + count).map((item) => makeRow(item));
    const left = items.length - start - rows.length;
    const onclick = () => {
      made.lastChild.remove();
      grow(MORE_ROWS)[0].firstChild.focus();
    };
    const label = left > MORE_ROWS ? `Show more of the other ${left.toLocaleString("en")}` : `Show the other ${left}`;
    if (left) rows.push(element("li", {}, element("button", { className: "more", onclick }, label)));
    rows.forEach((row, index) => (row.firstChild.tabIndex = start + index ? -1 : 0));
    made.append(...rows);
    return rows;
  }
  grow(FIRST_ROWS);
  return made;
}
