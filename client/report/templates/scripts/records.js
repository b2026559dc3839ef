// The records that the page holds as data, and the modules that they ran in. Either is a line of the tree.

/** In the order of drawing, so that a finding lies on top. */
const STATES = { fine: "fine", unchecked: "not checked", unmatched: "unmatched", inherits: "inherits", finding: "finding" };

class Module {
  modules = [];
  records = [];
  type = "";

  constructor(path, parent) {
    Object.assign(this, { path, parent, name: parent ? path.slice(path.lastIndexOf(".") + 1) : "(all)" });
    parent?.modules.push(this);
  }

  /** Sums up the records inside that match the search. */
  sumUp() {
    this.modules.forEach((module) => module.sumUp());
    const own = this.records.filter((record) => record.matches);
    const inside = this.modules.filter((module) => module.size);
    this.children = [...inside, ...own]; // Modules come first, since the records may be thousands.
    this.size = inside.reduce((sum, module) => sum + module.size, own.length);
    this.atFault = this.children.reduce((sum, line) => sum + line.atFault, 0);
    this.state = this.atFault ? "finding" : "fine";
    this.unchecked = this.children.reduce((sum, line) => sum + (line.unchecked ?? line.state === "unchecked"), 0);
    const some = (number, fate) => (number ? `, ${number.toLocaleString("en")} ${fate}` : "");
    this.remark = count(this.size, "record") + some(this.atFault, "at fault") + some(this.unchecked, "not checked");
    const worst = this.children.reduce((worst, line) => ((line.score ?? -1) > (worst?.score ?? -1) ? line : worst), null);
    [this.score, this.estimated] = [worst?.score ?? null, worst?.estimated];
  }
}

/** The modules that hold a record or a module, the outermost first. */
function parentsOf(line) {
  return line.parent ? [...parentsOf(line.parent), line.parent] : [];
}

function isInside(record, module) {
  let parent = record.parent;
  while (parent && parent !== module) parent = parent.parent;
  return Boolean(parent);
}

/** Unpacks what `records_data.py` packs. */
class Run {
  root = new Module("", null);
  modules = new Map([["", this.root]]);

  constructor(data) {
    Object.assign(this, { scoreName: data.score, limit: data.limit, figureNames: data.figures, bounds: data.lower_bounds });
    const number = (packed) => (packed === "inf" ? Infinity : packed);
    this.records = data.rows.map(([name, step, rank, module, type, place, state, status, remark, estimated, score, ...figures], order) => ({
      name, step, rank, order, estimated, findings: [],
      parent: this.#moduleAt(data.texts[module]), type: data.texts[type], place: data.texts[place],
      state: data.texts[state], status: data.texts[status], remark: data.texts[remark],
      score: number(score), figures: figures.map(number), atFault: Number(data.texts[state] === "finding"),
    }));
    for (const record of this.records) {
      record.parent.records.push(record);
      if (record.parent !== this.root) record.parent.type ||= record.type;
    }
    for (const [path, type] of data.module_types) {
      if (this.modules.has(path)) this.modules.get(path).type = type;
    }
    data.findings.forEach(({ kind, card, rows }, index) => {
      rows.forEach((order, nth) => this.records[order].findings.push({ number: index + 1, kind, card, isFirst: !nth }));
    });
    // Those worth showing: a run with one step in one process has none.
    this.counters = ["rank", "step"].filter((counter) => this.records.some((record) => record[counter]));
  }

  #moduleAt(path) {
    if (!this.modules.has(path)) {
      const parent = this.#moduleAt(path.slice(0, Math.max(path.lastIndexOf("."), 0)));
      this.modules.set(path, new Module(path, parent));
    }
    return this.modules.get(path);
  }

  /** Such as `rank 1, step 0`. */
  when(record) {
    return this.counters.map((counter) => `${counter} ${record[counter]}`).join(", ");
  }

  label(record) {
    return this.counters.length ? `${record.name}, ${this.when(record)}` : record.name;
  }

  score(line) {
    return (line.estimated ? estimate : figure)(line.score);
  }

  /** The line's other figures, as text. A module has none. */
  figures(line) {
    return this.figureNames.map((name, n) => {
      const write = !line.estimated ? figure : this.bounds.includes(name) ? lowerBound : estimate;
      return write(line.figures?.[n]);
    });
  }
}

/** What is said of a line, as text and as links to its findings. */
function remarkOn(line) {
  const findings = (line.findings ?? []).map(({ number, kind, card }) => {
    const text = `${kind}: finding ${number}`;
    return card ? link(text, card) : text;
  });
  return [...findings, line.remark].filter(Boolean).flatMap((part, n) => (n ? [", ", part] : [part]));
}
