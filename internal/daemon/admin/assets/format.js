// Turns numbers and keys into text. NaN stands for a figure that is not known.

const none = "–";
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const count = (n) => n.toLocaleString("en");
export const plural = (n, one, many) => `${count(n)} ${n === 1 ? one : many}`;
export const rate = (n) => (Number.isNaN(n) ? none : compact.format(n < 10 ? Math.round(n * 10) / 10 : Math.round(n)));
export const times = (n) => (Number.isNaN(n) ? none : `${n.toFixed(1)}×`);

export function percent(share) {
  if (Number.isNaN(share)) return none;
  return `${(100 * share).toFixed(share > 0 && share < 0.0995 ? 1 : 0)}%`;
}

export function duration(seconds) {
  if (Number.isNaN(seconds)) return none;
  if (seconds >= 0.9995) return `${seconds.toFixed(1)} s`;
  return seconds >= 0.0009995 ? `${compact.format(seconds * 1e3)} ms` : `${Math.round(seconds * 1e6)} µs`;
}

export function bytes(n) {
  const power = Math.min(Math.floor(Math.log2(Math.max(n, 1) / 0.976) / 10), 3);
  return `${compact.format(power ? n / 1024 ** power : Math.round(n))} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

export const moment = (text) => new Date(text).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

// printable spells out the characters that would hide, or reorder their neighbours.
export const printable = (key) =>
  key.replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (c) => `\\u{${c.codePointAt(0).toString(16)}}`) || '""';
