// A view is a function from the state to a tree of `h` nodes, which `render` makes the document match.
// What has not changed is left alone, so that the focus, a selection and the reader's place outlast a refresh.
// Text reaches the page only as text nodes, and the page's policy forbids setting HTML from a string.

const SVG_TAGS = ["svg", "polygon", "polyline"];

// `selector` is a tag with classes, as in "p.muted". A `key` among the attributes names a member of a list.
// Children that are false, null or empty are left out.
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const hasAttributes = children[0]?.constructor === Object && !children[0].tag;
  const { key, ...attributes } = hasAttributes ? children.shift() : {};
  attributes.class = [...classes, attributes.class].filter(Boolean).join(" ") || null;
  return { tag, key, attributes, children };
}

export function render(parent, children) {
  const unused = new Map([...parent.childNodes].map((node) => [node.viewKey ?? node, node]));
  const nodes = [...keyed(children, "")].map(([key, view]) => {
    const node = unused.get(key) ?? create(view);
    unused.delete(key);
    node.viewKey = key;
    update(node, view);
    return node;
  });
  for (const node of unused.values()) node.remove();
  arrange(parent, nodes);
}

// A child without a key is known by its place, which a sibling that is left out does not shift.
function* keyed(children, path) {
  for (const [index, view] of children.entries()) {
    if (Array.isArray(view)) yield* keyed(view, `${path}${index}.`);
    else if (view) yield [`${path}${view.key ?? index} ${view.tag}`, view];
  }
}

function create({ tag }) {
  if (!tag) return document.createTextNode("");
  return SVG_TAGS.includes(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
}

function update(node, view) {
  if (!view.tag) {
    if (node.data !== view) node.data = view;
    return;
  }
  const { value, ...attributes } = view.attributes;
  for (const name of Object.keys({ ...node.viewAttributes, ...attributes })) {
    const wanted = attributes[name] ?? null;
    if (name.startsWith("on")) node[name] = wanted;
    else if (wanted === null) node.removeAttribute(name);
    else if (node.getAttribute(name) !== String(wanted)) node.setAttribute(name, wanted);
  }
  node.viewAttributes = attributes;
  render(node, view.children);
  if (value !== undefined && node.value !== value) node.value = value;
}

// A node that is moved loses the focus, so the others move around it.
function arrange(parent, nodes) {
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next || node.contains(document.activeElement)) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

export const pill = (level, text) => h("span.pill", { class: level }, text);

// A button that is not `enabled` keeps the focus, which one that is disabled would lose.
export function button(label, onclick, { enabled = true, ...attributes } = {}) {
  return h("button", { ...attributes, "aria-disabled": enabled ? null : true, onclick: enabled ? onclick : null }, label);
}

// Each note has a `label` and a `text`.
export function notes(all, level = "") {
  const style = { error: "message", remedy: "remedy", "replay failed": "failed" };
  const lines = all.map(({ label, text }) => [h("dt", label), h("dd", { class: style[label] }, text)]);
  return all.length > 0 && h("dl.notes", { class: level }, lines);
}
