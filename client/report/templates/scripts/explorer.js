// Joins the search, the plot, the selection and the tree, and keeps their state in the address:
// `#search=softmax&record=153&zoom=100-200`, or `module=blocks.1` in place of the record.

class Explorer {
  query = "";
  selected = null;

  constructor(run) {
    const choose = (line) => this.select(line);
    Object.assign(this, { run, plot: new Plot(run), tree: new Tree(run, choose) });
    listenToPointer(this.plot, choose);
    listenToKeys(this.plot, choose, () => this.tree.focus());
    byId("search").oninput = (event) => this.search(event.target.value);
    // Once for each gesture, since browsers limit how often an address may change.
    for (const name of ["input", "keyup", "click", "pointerup"]) {
      byId("explorer").addEventListener(name, () => remember(this.#fragment));
    }
    onArrival((fragment, followed) => this.#arrive(new URLSearchParams(fragment), followed));
    this.search("");
  }

  search(query) {
    const { run } = this;
    byId("search").value = this.query = query;
    this.matching = search(run.records, query);
    run.records.forEach((record) => (record.matches = false));
    this.matching.forEach((record) => (record.matches = true));
    run.root.sumUp();
    const found = query.trim() ? `${this.matching.length.toLocaleString("en")} of ` : "";
    byId("matches").textContent = found + count(run.records.length, "record");
    this.#countStates();
    this.tree.reset((module) => found || module.atFault);
    this.#mark(this.#isListed(this.selected) ? this.selected : null);
  }

  /** Selects a record, a module or nothing. A search that hides it ends. */
  select(line) {
    if (line && !this.#isListed(line)) this.search("");
    this.#mark(line);
    if (line) byId("explorer").scrollIntoView({ block: "nearest" });
  }

  #isListed(line) {
    return line === this.run.root || Boolean(line?.matches ?? line?.size);
  }

  #mark(line) {
    this.selected = line;
    describeSelection(this.run, line);
    this.plot.show(this.matching, line);
    this.tree.select(line);
  }

  #countStates() {
    const entries = Object.entries(STATES).flatMap(([state, name]) => {
      const number = this.matching.reduce((sum, record) => sum + (record.state === state), 0);
      const entry = element("span", "", `${name}: ${number.toLocaleString("en")}`);
      entry.dataset.state = state;
      return number ? [entry] : [];
    });
    byId("legend").replaceChildren(...entries);
  }

  get #fragment() {
    return String(new URLSearchParams({
      ...(this.query && { search: this.query }),
      ...(this.selected && addressOf(this.selected)),
      ...(this.plot.isZoomed && { zoom: this.plot.range.join("-") }),
    }));
  }

  /** A link changes only what it names. Loading and Back restore the whole state. */
  #arrive(state, followed) {
    const { run, plot } = this;
    const query = state.get("search") ?? (followed ? this.query : "");
    if (query !== this.query) this.search(query);
    const zoom = /^(\d{1,9})-(\d{1,9})$/.exec(state.get("zoom"));
    if (zoom) plot.zoom(Number(zoom[1]), Number(zoom[2]));
    else if (!followed || state.has("search")) plot.zoom(...plot.whole);
    const line = run.records[parseInt(state.get("record"))] ?? run.modules.get(state.get("module")) ?? null;
    this.select(line);
    if (!line && !query && !zoom) return;
    byId("explorer").scrollIntoView({ block: "nearest" });
    this.tree.focus();
    remember(this.#fragment);
  }
}

const explorer = byId("data") && new Explorer(new Run(JSON.parse(byId("data").textContent)));
