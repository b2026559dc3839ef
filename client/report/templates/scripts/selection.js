// The panel that stays between the plot and the tree, with the selection's parents and all that is known of it.

/** The part of an address that selects a record or a module. */
function addressOf(line) {
  return line instanceof Module ? { module: line.path } : { record: line.order };
}

function describeSelection(run, line) {
  const panel = byId("selection");
  if (!line) {
    delete panel.dataset.state;
    return panel.replaceChildren(element("p", "aside", "Choose a point of the plot, or a module or a record below."));
  }
  const named = (module) => module.name + (module.type ? ` (${module.type})` : "");
  const parents = parentsOf(line).map((module) => link(named(module), new URLSearchParams(addressOf(module))));
  const own = element("b", "", line instanceof Module ? named(line) : run.label(line));
  const score = [line instanceof Module ? `highest ${run.scoreName}` : run.scoreName, run.score(line)];
  const figures = run.figures(line).map((text, n) => [run.figureNames[n], text]);
  const about = [
    ...[score, ...figures].filter(([, text]) => text).map(([name, text]) => element("span", "", `${name}: ${text}`)),
    element("span", "remark", ...remarkOn(line)),
    element("span", "", line.place ?? ""),
    link("Link to this", new URLSearchParams(addressOf(line))),
  ];
  panel.dataset.state = line.state;
  panel.replaceChildren(element("p", "path", ...parents, own), element("p", "about", ...about.filter((part) => part.textContent)));
}
