// Builds and updates the page. A string always becomes a text node, never markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...present(children));
  return element;
}

const present = (children) => children.flat(Infinity).filter(Boolean);

// html takes a tag with its classes, such as "td.number". Falsy children are left out.
export function html(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElement(tag), classes.length ? { class: classes.join(" ") } : {}, children);
}

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const withAttributes = (element, attributes) => fill(element, attributes, []);

// update changes only what differs, so that selection, focus and scrolling survive.
export function update(parent, ...children) {
  const wanted = present(children);
  wanted.forEach((next, i) => {
    const current = parent.childNodes[i];
    if (!current) {
      parent.append(next);
    } else if (current.nodeName !== next.nodeName) {
      current.replaceWith(next);
    } else if (next.nodeType === Node.TEXT_NODE) {
      if (current.data !== next.data) current.data = next.data;
    } else if (!current.isEqualNode(next)) {
      for (const name of current.getAttributeNames()) if (!next.hasAttribute(name)) current.removeAttribute(name);
      for (const { name, value } of next.attributes) current.setAttribute(name, value);
      update(current, [...next.childNodes]);
    }
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

// table takes each column as [its classes, its heading], and each row as its cells.
export function table(name, columns, rows) {
  return html(`table.${name}`,
    html("thead", html("tr", columns.map(([classes, heading]) => html(`th.${classes}`, heading)))),
    html("tbody", rows.map((cells) => html("tr", cells.map((cell, i) => html(`td.${columns[i][0]}`, cell))))));
}

export const badge = (tone, text) => html(`span.badge.${tone}`, text);

const unfolded = new Set();

export function toggleFold(id) {
  if (!unfolded.delete(id)) unfolded.add(id);
}

// fold keeps a long list to the items that rank highest, in their own order, and
// returns them with a button for the rest.
export function fold(id, items, limit, rank = () => 0) {
  if (items.length <= limit) return [items, null];
  const button = (text) => withAttributes(html("button", text), { "data-fold": id });
  if (unfolded.has(id)) return [items, button("Show fewer")];
  const kept = new Set([...items].sort((a, b) => rank(b) - rank(a)).slice(0, limit));
  return [items.filter((item) => kept.has(item)), button(`Show all ${items.length}`)];
}
