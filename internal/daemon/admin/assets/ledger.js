// The line that takes a pool's requests to its servers'.

import { html } from "./dom.js";
import { count } from "./format.js";

// ledger takes rates. Its figures are whole, and add up exactly as shown.
export function ledger(terms, { requests, servers, counted }) {
  if (!(requests > 0 || servers > 0) || Number.isNaN(requests + servers)) return null;
  const [total, sent] = [Math.round(requests), Math.round(servers)];
  const parts = terms.map(({ metric, words, sign }) => ({ words, value: sign * Math.round(counted(metric) || 0) }));
  const rest = parts.reduce((left, { value }) => left - value, total - sent);
  parts.push({ value: rest, words: rest < 0 ? "of the proxy's own steps, for other pools or still in flight" : "served by other pools or sent earlier" });
  const figure = (value) => html("strong", count(Math.abs(value)));
  return html("p.ledger",
    figure(total), " requests/s = ", figure(sent), " to servers",
    parts.filter(({ value }) => value !== 0).map(({ value, words }) => [value > 0 ? " + " : " − ", figure(value), ` ${words}`]));
}
