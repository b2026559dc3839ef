// The search. A record must match every word of the query, and a word may list choices with commas.
//
// A word is read in the first of these ways that finds any record. So `layer_norm` gives that op and not the remarks
// that mention it, and a word that is still being typed finds something.
//   1. As a glob for whole parts of a dotted name: a record's, its module's, a class's or a status.
//   2. As a source file, with or without a line.
//   3. As a piece of one of those. A number is never cut short, so `h.1` is not a piece of `h.10`.
//   4. As a piece of a remark.

const NUMBERED = {
  step: (record) => [record.step],
  rank: (record) => [record.rank],
  finding: (record) => record.findings.map(({ number }) => number),
};

/** The records that `query` finds. */
function search(records, query) {
  const tests = [];
  const words = query.toLowerCase().replace(/["']/g, "").replaceAll("not checked", "unchecked")
    .replace(/(?<!\S)(step|rank|finding)s?[\s:=]*(\d+(?:,\d+)*),?(?!\S)/g, (_, name, list) => {
      const wanted = list.split(",").map(Number);
      tests.push((record) => NUMBERED[name](record).some((number) => wanted.includes(number)));
      return "";
    });
  for (const word of words.match(/\S+/g) ?? []) {
    const choices = word.split(",").filter(Boolean).map((choice) => testFor(choice, records));
    tests.push((record) => choices.some((test) => test(record)));
  }
  return records.filter((record) => tests.every((test) => test(record)));
}

function testFor(word, records) {
  const [glob, piece] = [globPattern(word), piecePattern(word)];
  const readings = [
    [`(^|\\.)${glob}(\\.|$)`, namesOf],
    [`(^|[/\\\\])${glob}(:\\d+)?$`, (record) => [record.place]],
    [piece, (record) => [...namesOf(record), record.place]],
    [piece, (record) => [record.remark]],
  ];
  const tests = readings.map(([pattern, textsOf]) => {
    const expression = new RegExp(pattern, "i");
    return (record) => textsOf(record).some((text) => expression.test(text));
  });
  return tests.find((test) => records.some(test)) ?? (() => false);
}

function namesOf(record) {
  return (record.names ??= [
    record.name, record.parent.path, record.type, ...parentsOf(record).map((module) => module.type),
    record.state, record.status, ...record.findings.flatMap(({ kind }) => [kind, "finding"]),
  ].filter(Boolean));
}

function piecePattern(word) {
  return `${/^\d/.test(word) ? "(?<!\\d)" : ""}${globPattern(word)}${/\d$/.test(word) ? "(?!\\d)" : ""}`;
}

/** A regular expression for a glob with `*`, `?`, `[abc]`, `[0-3]` and `[!abc]`. */
function globPattern(glob) {
  return glob.replace(/\*+|\[!?[\w-]+\]|[^\w]/g, (token) => {
    if (token[0] === "*") return ".*";
    if (token === "?") return ".";
    if (token.length === 1) return `\\${token}`;
    return token.replace("!", "^").replace(/(.)-(?=(.))/g, (range, low, high) => (low <= high ? range : low));
  });
}
