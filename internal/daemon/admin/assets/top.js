// The card that says what is in the cache: prefixes, big values, hot keys and clients.

import { fold, html, table, withAttributes } from "./dom.js";
import { bytes, duration, moment, percent, plural, printable, rate } from "./format.js";

const shownPrefixes = 10;
const shownRows = 5;
const pollMillis = 2000;
const timeoutMillis = 30000;
// A larger fleet is asked only at the reader's wish.
const smallFleet = 32;

export class Top {
  #report;
  #failure;
  #wish; // for the whole fleet or against it, once the reader has chosen
  #asking = false;
  #askedAt = -Infinity;

  // Each proxy has its own aliases, so hidden names do not add up.
  #wholeFleet({ members }) {
    return members.length > 1 && (this.#wish ?? (members.length <= smallFleet && this.#report?.hiding === 0));
  }

  toggle(snapshot) {
    this.#wish = !this.#wholeFleet(snapshot);
    this.#askedAt = -Infinity;
  }

  // poll never holds up the rest of the page.
  async poll(snapshot) {
    if (this.#asking || performance.now() - this.#askedAt < pollMillis - 100) return;
    [this.#asking, this.#askedAt] = [true, performance.now()];
    try {
      const response = await fetch(`v1/top?fleet=${this.#wholeFleet(snapshot)}`, { signal: AbortSignal.timeout(timeoutMillis) });
      if (!response.ok) throw new Error(await response.text());
      [this.#report, this.#failure] = [await response.json(), undefined];
      if (this.#report.hiding > 0) this.#wish ??= false;
    } catch (error) {
      this.#failure = error.message;
    }
    this.#asking = false;
  }

  card(snapshot) {
    const report = this.#report;
    if (!report) return null;
    const { proxies, silent, window_seconds: seconds } = report;
    const scope = proxies > 1 || silent ? plural(proxies, "proxy", "proxies") : "this proxy";
    return html("section.card.top",
      html("div.heading",
        html("div", html("h2", "What is in the cache"),
          html("span.quiet", seconds > 0 ? `${scope} · estimated over ${Math.round(seconds)} s` : `${scope} · no recent requests`)),
        snapshot.members.length > 1 &&
          withAttributes(html("button", this.#wholeFleet(snapshot) ? "Show only this proxy" : "Show the whole fleet"), { "data-scope": "" })),
      this.#failure && html("p.notice.warn", "These figures are out of date: ", this.#failure),
      silent && html("p.notice.warn", `Left out: ${plural(silent.length, "proxy", "proxies")}, such as ${silent[0].proxy}: ${silent[0].cause}.`),
      prefixes(report.prefixes),
      html("div.lists",
        list("values", "Biggest value", "Size", report.biggest_values, key, (v) => withAttributes(html("span", bytes(v.bytes)), { title: `seen ${moment(v.seen)}` })),
        list("hottest", "Hottest key", "Req/s", report.hottest_keys, key, (k) => rate(k.rate)),
        list("clients", "Client", "Req/s", report.clients, client, (c) => rate(c.rate))));
  }
}

const place = ({ pool, database }) => (database ? `${pool}/db${database}` : pool);
const key = (row) => [html("code", printable(row.key)), row.cut && "…"];
const client = ({ name, address }) => (name ? [html("code", printable(name)), " at ", address] : address);

function prefixes(rows) {
  if (rows.length === 0) return null;
  const [shown, more] = fold("top prefixes", rows, shownPrefixes);
  return html("div",
    table("prefixes", [
      ["name", "Prefix"], ["quiet.wide", "Pool"], ["number.rate", "Req/s"], ["number.wide", "Writes"], ["number.hits", "Hits"],
      ["number.wide", "Misses/s"], ["number.wide", "Err/s"], ["number", "Bytes/s"], ["number.wide", "Latency"],
    ], shown.map((row) => [
      row.prefix ? html("code", printable(row.prefix)) : html("span.quiet", "the rest"),
      place(row), rate(row.rate), percent(row.write_rate / row.rate), percent(row.hit_ratio ?? NaN), rate(row.miss_rate),
      html(row.error_rate > 0 ? "span.alarming" : "span", rate(row.error_rate)),
      bytes(row.request_byte_rate + row.reply_byte_rate), duration(row.latency_seconds),
    ])),
    more);
}

function list(name, heading, unit, rows, label, figure) {
  if (rows.length === 0) return null;
  const [shown, more] = fold(`top ${name}`, rows, shownRows);
  return html("div",
    table(name, [["name", heading], ["number", unit]], shown.map((row) => [[label(row), " ", html("span.quiet", place(row))], figure(row)])),
    more);
}
