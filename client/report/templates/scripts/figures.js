// How numbers are written.

const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

/** A number to `digits` significant digits. Just below 1, as a cosine is, those are the digits past the nines. */
function figure(number, digits = 3) {
  if (number === null || number === undefined) return "";
  if (number === Infinity) return "off the scale";
  if (number > 0.9 && number < 1) {
    const nines = Math.floor(-Math.log10(1 - number));
    return String(Number(number.toFixed(Math.max(nines + 1, digits))));
  }
  const rounded = Number(number.toPrecision(digits));
  const plain = rounded === 0 || (Math.abs(rounded) >= 1e-3 && Math.abs(rounded) < 1e6);
  return plain ? rounded.toLocaleString("en", { maximumSignificantDigits: digits }) : number.toExponential(Math.min(digits - 1, 1));
}

/** An estimate deserves one digit. */
function estimate(number) {
  return Number.isFinite(number) ? `≈${figure(number, 1)}` : figure(number);
}

/** Rounded down, so that it is still a bound. */
function lowerBound(number) {
  if (!Number.isFinite(number)) return figure(number);
  const [digits, exponent] = number.toExponential().split("e");
  return `≥${figure(Number(`${digits.slice(0, 3)}e${exponent}`), 2)}`;
}
