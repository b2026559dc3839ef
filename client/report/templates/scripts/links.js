// Links within the page. The address's fragment names an element, such as `finding-4`, or holds a section's state.
// The page follows its links itself, because in a notebook's frame the browser would load the notebook instead.

const arrivalListeners = [];

/** Calls `listener(fragment, followed)` for each new fragment. `followed` is false on loading, Back and Forward. */
function onArrival(listener) {
  arrivalListeners.push(listener);
}

const addressWith = (fragment) => `${location.href.split("#")[0]}#${fragment}`;

/** Puts `fragment` in the address, with no new entry in the history. */
function remember(fragment) {
  if (fragment !== location.hash.slice(1)) history.replaceState(null, "", addressWith(fragment));
}

function follow(fragment) {
  if (fragment !== location.hash.slice(1)) history.pushState(null, "", addressWith(fragment));
  arrive(true);
}

function arrive(followed) {
  const fragment = location.hash.slice(1);
  document.querySelector(".linked")?.classList.remove("linked");
  const [[name, value] = []] = new URLSearchParams(fragment);
  const target = name && !value && byId(name);
  if (target) showElement(target);
  else for (const listener of arrivalListeners) listener(fragment, followed);
}

function showElement(target) {
  target.classList.add("linked");
  if (target.matches("details")) target.open = true;
  target.scrollIntoView();
  target.querySelector("summary, a")?.focus({ preventScroll: true });
}

document.addEventListener("click", (event) => {
  const anchor = event.target.closest('a[href^="#"]');
  if (!anchor || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  follow(anchor.getAttribute("href").slice(1));
});
addEventListener("hashchange", () => arrive(false));
addEventListener("DOMContentLoaded", () => arrive(false));
