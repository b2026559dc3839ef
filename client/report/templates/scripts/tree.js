// The module tree. Only the lines in view are in the document.

const MOST_PRINTED_LINES = 300;

class Tree {
  #element = byId("tree");
  #opened = new Set();
  #lines = [];
  #selected = null;
  #printing = false;

  /** `choose(line)` is called when the user selects a line. */
  constructor(run, choose) {
    Object.assign(this, { run, choose });
    const figures = run.figureNames.map((name) => element("span", "figure", name));
    const counters = run.counters.map((counter) => element("span", counter, counter));
    byId("columns").append(
      element("span", "name", "module or record"), ...counters, element("span", "score", run.scoreName), ...figures,
      element("span", "remark"), element("span", "place", "source"),
    );
    const lastStep = run.records.reduce((last, record) => Math.max(last, record.step), 0);
    byId("explorer").style.setProperty("--step-digits", Math.max(4, String(lastStep).length));
    this.#element.style.setProperty("--most-lines", run.records.length + run.modules.size);
    this.#element.onscroll = () => this.#draw();
    this.#element.onkeydown = (event) => this.#press(event);
    for (const name of ["resize", "beforeprint", "afterprint"]) {
      addEventListener(name, () => {
        if (name !== "resize") this.#printing = name === "beforeprint";
        this.#draw();
      });
    }
  }

  /** Starts over after a search, with just the modules open for which `isOpen` holds. */
  reset(isOpen) {
    this.#opened = new Set([this.run.root, ...[...this.run.modules.values()].filter(isOpen)]);
    this.#element.scrollTop = 0;
    this.#list();
  }

  /** Marks a line or none, and scrolls to it. If it was out of view, as many of its parents as fit come with it. */
  select(line) {
    this.#selected = line;
    const parents = line ? parentsOf(line) : [];
    parents.forEach((module) => this.#opened.add(module));
    this.#list();
    if (!line) return;
    const [tree, height] = [this.#element, this.#lineHeight];
    const topOf = (line) => this.#lines.indexOf(line) * height;
    const least = topOf(line) + height - tree.clientHeight;
    const isNear = tree.scrollTop >= least - height && tree.scrollTop <= topOf(line) + height;
    if (isNear) tree.scrollTop = Math.min(Math.max(tree.scrollTop, least), topOf(line));
    else tree.scrollTop = parents.map(topOf).find((top) => top >= least) ?? (least + topOf(line)) / 2;
    this.#draw();
  }

  focus() {
    this.#element.focus({ preventScroll: true });
  }

  get #lineHeight() {
    return byId("columns").offsetHeight;
  }

  #list() {
    this.#lines = [];
    const add = (line) => {
      this.#lines.push(line);
      if (this.#opened.has(line)) line.children.forEach(add);
    };
    add(this.run.root);
    this.#draw();
  }

  #draw() {
    const [tree, height] = [this.#element, this.#lineHeight];
    byId("lines").style.height = `${this.#lines.length * height}px`;
    const first = this.#printing ? 0 : Math.max(0, Math.floor(tree.scrollTop / height) - 10);
    const shown = this.#printing ? this.#printed() : this.#lines.slice(first, first + 45);
    byId("lines").replaceChildren(...shown.map((line, n) => this.#row(line, first + n, height)));
    const unprinted = this.#lines.length - shown.length;
    byId("unprinted").textContent = unprinted ? `${count(unprinted, "more line")}. Search before printing to choose others.` : "";
    tree.setAttribute("aria-activedescendant", byId("lines").querySelector("[aria-selected=true]")?.id ?? "");
  }

  /** If there are too many lines for paper, the records that are at fault or selected take the room. */
  #printed() {
    if (this.#lines.length <= MOST_PRINTED_LINES) return this.#lines;
    const matters = (line) => line instanceof Module || line.atFault || line.findings.length || line === this.#selected;
    return this.#lines.filter(matters).slice(0, MOST_PRINTED_LINES);
  }

  #row(line, position, height) {
    const cell = (className, ...parts) => {
      const made = element("span", className, ...parts);
      return Object.assign(made, { title: made.textContent });
    };
    const [isModule, depth] = [line instanceof Module, parentsOf(line).length];
    const name = cell("name", line.name);
    if (isModule && line.type) name.dataset.class = line.type;
    const place = cell("place", element("bdi", "", line.place?.split("/").pop() ?? ""));
    place.title = line.place ?? "";
    const row = element(
      "div", "row", name, ...this.run.counters.map((counter) => cell(counter, line[counter] ?? "")),
      cell("score", this.run.score(line)), ...this.run.figures(line).map((text) => cell("figure", text)), cell("remark", ...remarkOn(line)), place,
    );
    row.querySelectorAll("a").forEach((anchor) => (anchor.tabIndex = -1)); // Enter on the row follows it.
    row.id = `line-${position}`;
    row.style.cssText = `top: ${position * height}px; --depth: ${depth}`;
    row.dataset.state = line.state;
    row.setAttribute("role", "treeitem");
    row.setAttribute("aria-level", depth + 1);
    row.setAttribute("aria-selected", line === this.#selected);
    if (isModule) row.setAttribute("aria-expanded", this.#opened.has(line));
    row.onclick = () => this.#toggle(line);
    return row;
  }

  /** Selects a line, and if it is a module, opens or folds it. */
  #toggle(line) {
    if (line instanceof Module && !this.#opened.delete(line)) this.#opened.add(line);
    this.choose(line);
  }

  #press(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const line = this.#selected ?? this.run.root;
    const [isModule, isOpen] = [line instanceof Module, this.#opened.has(line)];
    const page = Math.floor(this.#element.clientHeight / this.#lineHeight) - 1;
    const moveBy = (lines) => {
      const position = this.#lines.indexOf(this.#selected) + lines;
      this.choose(this.#lines[Math.min(Math.max(position, 0), this.#lines.length - 1)]);
    };
    const toggle = () => this.#toggle(line);
    const card = line.findings?.[0]?.card;
    const action = {
      ArrowDown: () => moveBy(1),
      ArrowUp: () => moveBy(-1),
      PageDown: () => moveBy(page),
      PageUp: () => moveBy(-page),
      Home: () => moveBy(-Infinity),
      End: () => moveBy(Infinity),
      ArrowRight: () => isModule && (isOpen ? this.choose(line.children[0] ?? line) : toggle()),
      ArrowLeft: () => (isOpen ? toggle() : this.choose(line.parent ?? line)),
      Enter: () => (card ? follow(card) : toggle()),
      " ": toggle,
      Escape: () => this.choose(null),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }
}
