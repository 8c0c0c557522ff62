// What concerns the whole fleet: its state, a reshard, outages and the members.

import { bar } from "./charts.js";
import { badge, fold, html, table, withAttributes } from "./dom.js";
import { count, moment, percent, plural } from "./format.js";

const shownMembers = 12;

function state(snapshot) {
  if (!snapshot.ready) return badge("bad", "Not ready");
  if (snapshot.detached) return badge("bad", "Detached");
  if (snapshot.fleet_error) return badge("warn", "Fleet unknown");
  if (snapshot.routing_error) return badge("bad", "Edit rejected");
  if (snapshot.pools.some((pool) => pool.replication?.lost > 0)) return badge("bad", "Keys without a server");
  if (snapshot.discovery?.some((pool) => pool.problem)) return badge("warn", "Not following DNS");
  if (snapshot.reshard) return badge("busy", "Resharding");
  if (snapshot.refill) return badge("busy", "Refilling");
  if (snapshot.pools.some((pool) => pool.replication?.short > 0)) return badge("warn", "Short of replicas");
  const breakerOpen = Object.values(snapshot.loads).some((pool) => Object.values(pool.servers).some((s) => s.breaker_open));
  if (snapshot.outages.length > 0 || breakerOpen) return badge("warn", "Server down");
  return snapshot.settled ? badge("good", "Settled") : badge("busy", "Changing");
}

export function summary(snapshot, failure) {
  return [
    snapshot && html("span.quiet", `${snapshot.id} · revision ${snapshot.routing_revision}`),
    failure ? badge("bad", "No answer") : state(snapshot),
  ];
}

export const notice = (tone, title, text) => html(`p.notice.${tone}`, html("strong", title), " ", text);

export function notices({ not_ready, detached, fleet_error, routing_error, routing_waits, upgrade, discovery, offer_login }) {
  return [
    not_ready && notice("bad", "This proxy is not ready.", not_ready),
    detached && notice("bad", "This proxy is detached.", "The fleet may be changing plans without it."),
    routing_error && notice("bad", "The newest routing document is not in force.", routing_error),
    routing_waits && notice("warn", "The newest routing document waits.", routing_waits),
    upgrade && notice(upgrade.kept_out_by ? "warn" : "busy", "Upgrade:", upgrade.summary),
    ...(discovery ?? []).map(({ pool, problem }) => problem && notice("warn", `Pool ${pool} does not follow DNS.`, problem)),
    fleet_error && notice("warn", "etcd could not be asked about the fleet.", fleet_error),
    offer_login && html("p.quiet", withAttributes(html("a", "Log in"), { href: "login" }), " to see the names of keys."),
  ];
}

function steps(names, current) {
  const reached = names.indexOf(current);
  return html("ol.steps", names.map((name, i) =>
    i === reached ? withAttributes(html("li", name), { "aria-current": "step" }) : html(i < reached ? "li.done" : "li", name)));
}

export function reshardCard({ reshard }) {
  if (!reshard) return null;
  const { progress } = reshard;
  return html("section.card.reshard",
    html("div.heading",
      html("div", html("h2", "Reshard"), html("span.quiet", `revision ${reshard.from_revision} to ${reshard.to_revision}`)),
      html("span.quiet", `${reshard.phase} since ${moment(reshard.since)}`)),
    steps(reshard.phases, reshard.phase),
    progress.servers > 0 && [
      bar("c0", progress.servers_done / progress.servers),
      html("p",
        `${count(progress.servers_done)} of ${plural(progress.servers, "server", "servers")} swept · `,
        `${count(progress.keys_scanned)} keys scanned, ${count(progress.keys_moved)} moved, ${count(progress.keys_deleted)} deleted`),
    ],
    progress.trouble && notice("warn", "The sweep is held up.", progress.trouble),
    reshard.abandoned && notice("warn", "Abandoned, with the keys that had not moved:", reshard.abandoned.join(", ")));
}

export function failoverCard({ outages }) {
  if (outages.length === 0) return null;
  return html("section.card.failover",
    html("div.heading", html("h2", "Failover")),
    outages.map((outage) => html("div.outage",
      html("p", html("strong", `${outage.pool} / ${outage.server}`), html("span.quiet", ` out since ${moment(outage.since)}`)),
      steps(["down", outage.state === "held" ? "held" : "diverted", "recovering", "up"], outage.state),
      outage.lost_track && notice("warn", "The fleet lost track of its writes.", outage.lost_track),
      outage.trouble && notice("warn", "It stays out until it can be cleaned.", outage.trouble),
      outage.state === "held" && html("p", "It waits for ", html("code", "cacheproxy flush"), " or ", html("code", "cacheproxy release"), "."))));
}

// The steps of a server's absence. Those left out last only for a barrier.
const absenceSteps = ["out", "cleaning", "refilling", "up"];
const shownAs = { leaving: "out", refilled: "refilling", joining: "refilling" };
const shownAbsences = 8;

export function replicasCard({ pools, refill }) {
  const troubled = pools.filter(({ replication }) => replication?.short > 0 || replication?.unsynced);
  if (troubled.length === 0 && !refill) return null;
  const absences = troubled.flatMap((pool) => pool.servers.filter(({ state }) => state !== "up").map((server) => ({ ...server, pool: pool.name })));
  const [shown, more] = fold("absences", absences, shownAbsences);
  return html("section.card.replicas",
    html("div.heading", html("h2", "Replicas")),
    troubled.map(({ name, replication: { short, lost, unsynced } }) => [
      lost > 0 && notice("bad", name, `${percent(lost)} of keys have no server in service.`),
      short > 0 && notice("warn", name, `${percent(short)} of keys are short of replicas.`),
      unsynced && notice("busy", name, "Its first keys are being copied to their replicas."),
    ]),
    shown.map(({ pool, name, zone, state, since }) => html("div.outage",
      html("p", html("strong", `${pool} / ${name}`), html("span.quiet", zone && ` in zone ${zone},`, ` out since ${moment(since)}`)),
      steps(absenceSteps, shownAs[state] ?? state))),
    more,
    refill && [
      bar("c0", refill.progress),
      html("p.refill", `Refill ${percent(refill.progress)} done · ${count(refill.keys_scanned)} keys scanned, ${count(refill.keys_copied)} copied`),
      refill.trouble && notice("warn", "The refill is held up.", refill.trouble),
    ]);
}

export function membersCard({ id, leader, members, plan, upgrade }) {
  if (members.length === 0) return null;
  // A member can be ahead of the proxy that serves this page.
  const newest = members.reduce((most, member) => Math.max(most, member.drained.number), plan.number);
  const progress = (member) => {
    if (member.fault) return [badge("bad", "cannot follow"), " ", member.fault];
    return member.drained.number < newest ? badge("busy", "catching up") : badge("good", "in step");
  };
  const outdated = new Set(upgrade?.outdated);
  const urgency = (member) => (member.fault || outdated.has(member.id) || member.drained.number < newest ? 2 : Number(member.id === id || member.id === leader));
  const [shown, more] = fold("members", members, shownMembers, urgency);
  return html("section.card.fleet",
    html("div.heading", html("div", html("h2", "Fleet"), html("span.quiet", plural(members.length, "proxy", "proxies")))),
    table("members", [["name", "Proxy"], ["quiet.wide", "Admin address"], ["number", "Plan"], ["state", "State"]],
      shown.map((member) => [
        [html("span", member.id), member.id === leader && badge("plain", "leader"), member.id === id && badge("plain", "this one"),
          outdated.has(member.id) && badge("warn", "earlier release")],
        member.admin,
        String(member.drained.number),
        progress(member),
      ])),
    more);
}
