// Text reaches the page only as text nodes, and the page's policy forbids setting HTML from a string.
// What has not changed is left alone, so that the focus and a selection outlast a refresh.

export const $ = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

export const button = (label, className, onclick) => Object.assign(element("button", className, label), { onclick });

export function write(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function writePill(node, level, text) {
  node.className = `pill ${level}`;
  write(node, text);
}

// Makes `nodes` the children of `parent`. A node that is moved loses the focus, so the others move around it.
export function arrange(parent, nodes) {
  let next = parent.firstChild;
  const removeUntil = (end) => {
    while (next && next !== end) {
      const removed = next;
      next = next.nextSibling;
      removed.remove();
    }
  };
  for (const node of nodes) {
    if (node.contains(document.activeElement)) removeUntil(node);
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
  removeUntil(null);
}

// Fills a <dl> with notes, each a `label` and a `text`.
export function writeNotes(list, notes, level = "") {
  list.className = `notes ${level}`;
  while (list.children.length > 2 * notes.length) list.lastChild.remove();
  while (list.children.length < 2 * notes.length) list.append(element("dt", ""), element("dd", ""));
  notes.forEach(({ label, text }, index) => {
    write(list.children[2 * index], label);
    write(list.children[2 * index + 1], text);
    list.children[2 * index + 1].className = { error: "message", remedy: "remedy" }[label] ?? "";
  });
}
