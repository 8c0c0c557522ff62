// The card of one pool: its ring, its servers' load and its hot keys.

import { bar, colourOf, lines, ring } from "./charts.js";
import { badge, fold, html, table } from "./dom.js";
import { duration, percent, plural, printable, rate, times } from "./format.js";
import { ledger } from "./ledger.js";
import { own } from "./traffic.js";

const shownServers = 16;
const shownKeys = 8;

export function poolCard(pool, snapshot, traffic) {
  const layout = snapshot.layouts[pool.name];
  const servers = pool.servers.map((server, i) => ({
    ...server,
    ...traffic.now(pool.name, server.name),
    colour: colourOf(i),
    share: layout.shares[i],
  }));
  const total = servers.reduce((sum, server) => sum + (server.requests || 0), 0);
  const urgency = (server) => (server.state !== "up" || server.breakerOpen ? Number.MAX_VALUE : server.requests || 0);
  const [shown, more] = fold(`servers ${pool.name}`, servers, shownServers, urgency);

  return html("section.card.pool",
    html("div.heading",
      html("div",
        html("h2", pool.name),
        html("span.quiet", `${pool.protocol} · ${layout.placement} · ${plural(servers.length, "server", "servers")}`,
          pool.replication && ` · factor ${pool.replication.factor}`)),
      figures(traffic.now(pool.name))),
    html("div.stack", fates(own(snapshot.fates, pool.name))),
    html("div.body",
      picture(layout, servers, total),
      html("div",
        lines(shown.map(({ name, colour }) => ({ colour, points: traffic.history(pool.name, name) }))),
        serverTable(shown, total, (replica) => traffic.now(pool.name, replica.address)),
        more,
        ledger(snapshot.terms, traffic.sums(pool.name)))),
    hotKeys(pool, snapshot.hot_keys.filter((key) => key.pool === pool.name), servers));
}

// fates gives one sentence for all the servers that share it.
function fates(byServer = {}) {
  const sentences = [...new Set(Object.values(byServer))];
  return sentences.map((sentence) => html("p.notice.warn.fate",
    html("strong", `${Object.keys(byServer).filter((name) => byServer[name] === sentence).join(", ")}:`), " ", sentence));
}

function figures({ requests, hitRatio, latency, errors }) {
  const figure = (name, label, text, alarming) => html(`div.${name}`, html("dt", label), html(alarming ? "dd.alarming" : "dd", text));
  return html("dl.figures",
    figure("requests", "requests/s", rate(requests)),
    figure("hits", "hits", percent(hitRatio)),
    figure("latency", "mean latency", duration(latency)),
    figure("errors", "errors/s", rate(errors), errors > 0));
}

function picture(layout, servers, total) {
  const slice = ({ name, colour }, share, whole, what) => ({ colour, share, title: `${name}: ${percent(whole)} of ${what}` });
  const keys = layout.owners
    ? layout.owners.map((i) => slice(servers[i], 1 / layout.owners.length, servers[i].share, "keys"))
    : servers.map((server) => slice(server, server.share, server.share, "keys"));
  const requests = servers.map((server) => slice(server, server.requests / total, server.requests / total, "requests"));
  const busiest = Math.max(...servers.map((server) => server.requests || 0));
  const outer = !layout.owners ? "share of keys" : layout.placement === "slots" ? "slots, sampled" : "the ring, sampled";
  return html("figure",
    total > 0 ? ring(keys, requests, times((busiest * servers.length) / total), "busiest / mean") : ring(keys, [], "idle", "no requests"),
    html("figcaption", html("span", `Outer: ${outer}`), html("span", "Inner: share of requests")));
}

function health({ state, breakerOpen }) {
  if (state !== "up") return badge(["down", "held", "leaving", "out"].includes(state) ? "bad" : "warn", state);
  return breakerOpen && badge("bad", "down");
}

function serverTable(servers, total, ratesOf) {
  const scale = 1.15 * Math.max(...servers.map((server) => Math.max(server.requests || 0, server.share * total)));
  const numbers = ({ requests, latency, errors }) => [rate(requests), duration(latency), html(errors > 0 ? "span.alarming" : "span", rate(errors))];
  const rows = servers.flatMap((server) => [
    [
      [html(`span.server.${server.colour}`, server.name), server.zone && badge("plain", `zone ${server.zone}`), health(server)],
      server.address !== server.name && server.address,
      percent(server.share),
      bar(server.colour, server.requests / scale, (server.share * total) / scale),
      ...numbers(server),
    ],
    ...(server.replicas ?? []).map((replica) => [
      [html("span.replica", replica.address), replica.state === "unfit" && badge("warn", "unfit")],
      "replica", "", "", ...numbers(ratesOf(replica)),
    ]),
  ]);
  return table("servers", [
    ["name", "Server"], ["quiet.roomy", "Address"], ["number.wide", "Keys"], ["load", "Load"],
    ["number.requests", "Req/s"], ["number.wide", "Latency"], ["number", "Err/s"],
  ], rows);
}

function hotKeys(pool, keys, servers) {
  if (keys.length === 0) return html("p.quiet.hot", "No hot keys.");
  const colours = new Map(servers.map(({ name, colour }) => [name, colour]));
  const server = (name) => html(`span.server.${colours.get(name) ?? "quiet"}`, name);
  const [shown, more] = fold(`keys ${pool.name}`, keys, shownKeys);
  return html("div.hot",
    table("keys", [["key", "Hot key"], ["number.rate", "Req/s"], ["number.wide", "Writes/s"], ["owner", "Owner"], ["copies", "Copies"]],
      shown.map((key) => [
        [html("code", printable(key.key)), key.pinned && badge("plain", "pinned"), key.write_hot && badge("warn", "write-hot")],
        rate(key.rate),
        rate(key.write_rate),
        server(key.owner),
        key.copies > 0 ? key.servers.map(server) : html("span.quiet", "none"),
      ])),
    more);
}
