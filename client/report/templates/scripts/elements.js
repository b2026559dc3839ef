// Making elements. Users' text reaches the page only as text nodes and attributes, never as markup.

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function link(text, fragment) {
  return Object.assign(element("a", "", text), { href: `#${fragment}` });
}

/** The value of one of the style sheet's colours, for a canvas. */
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
