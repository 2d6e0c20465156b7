// Builds elements, and brings the page in line with them. A string only ever becomes a text node or an attribute.

/** `h("td.right", {title: "…"}, "text")`. Attributes and children that are null, false or empty are left out. */
export function h(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  const attributes = parts[0]?.constructor === Object ? parts.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (isShown(value)) setAttribute(element, name, value);
  }
  if (classes.length) element.classList.add(...classes);
  element.append(...parts.flat(Infinity).filter(isShown));
  return element;
}

export const byId = (id) => document.getElementById(id);

/** Changes only what differs, so that focus, selection and scrolling outlast an update. */
export function show(parent, ...children) {
  const wanted = children.flat(Infinity).filter(isShown);
  const keys = new Set(wanted.map(keyOf));
  for (const old of [...parent.childNodes]) {
    if (keyOf(old) && !keys.has(keyOf(old))) old.remove();
  }
  wanted.forEach((node, index) => {
    const here = parent.childNodes[index];
    const key = keyOf(node);
    const old = key ? [...parent.childNodes].find((each, at) => at >= index && keyOf(each) === key) : here;
    const fits = old?.nodeName === node.nodeName && keyOf(old) === key;
    if (!fits || old !== here) place(parent, fits ? old : node, here ?? null);
    if (fits) update(old, node);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

/** Inserts or moves a node. The browser takes the focus from an element that moves, so this gives it back. */
function place(parent, node, next) {
  const focused = node.contains(document.activeElement) ? document.activeElement : null;
  parent.insertBefore(node, next);
  focused?.focus({ preventScroll: true });
}

function update(old, node) {
  if (old.isEqualNode(node)) return;
  if (old.nodeType === Node.TEXT_NODE) {
    old.data = node.data;
    return;
  }
  for (const { name } of [...old.attributes]) {
    if (!node.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) {
    if (old.getAttribute(name) !== value) setAttribute(old, name, value);
  }
  show(old, ...node.childNodes);
}

function setAttribute(element, name, value) {
  if (name === "style") element.style.cssText = value; // the Content-Security-Policy forbids the attribute
  else element.setAttribute(name, value);
}

// A row with a key stays the same element, so a button under the pointer never comes to mean another row.
const keyOf = (node) => node.dataset?.key;
const isShown = (value) => value !== null && value !== undefined && value !== false && value !== "";
