// Asks the proxy for a snapshot every second while the page is visible, and draws it.

import { fold, html, toggleFold, update } from "./dom.js";
import { failoverCard, membersCard, notice, notices, replicasCard, reshardCard, summary } from "./fleet.js";
import { poolCard } from "./pool.js";
import { Top } from "./top.js";
import { Traffic } from "./traffic.js";

const pollMillis = 1000;
const timeoutMillis = 5000;
const shownPools = 12;

const traffic = new Traffic();
const top = new Top();
let snapshot; // the last that came
let failure; // why no newer one has

function cards() {
  const [pools, more] = fold("pools", snapshot.pools, shownPools);
  return [
    html("div.stack", notices(snapshot), failoverCard(snapshot), replicasCard(snapshot), reshardCard(snapshot)),
    pools.map((pool) => poolCard(pool, snapshot, traffic)),
    more,
    top.card(snapshot),
    membersCard(snapshot),
  ];
}

function draw() {
  update(document.querySelector("#summary"), summary(snapshot, failure));
  update(document.querySelector("main"),
    html("div.stack", failure && notice("bad", "The proxy does not answer, so this page is out of date.", failure)),
    snapshot && html(failure ? "div.stack.stale" : "div.stack", cards()));
}

async function poll() {
  try {
    const response = await fetch("snapshot", { signal: AbortSignal.timeout(timeoutMillis) });
    if (!response.ok) throw new Error(`HTTP ${response.status}`);
    snapshot = await response.json();
    traffic.add(snapshot);
    top.poll(snapshot).then(draw);
    failure = undefined;
  } catch (error) {
    failure = error.message;
  }
}

async function tick() {
  const wanted = !document.hidden;
  if (wanted) await poll();
  setTimeout(tick, pollMillis);
  if (wanted) draw();
}

document.addEventListener("click", ({ target }) => {
  if (target.dataset?.fold) toggleFold(target.dataset.fold);
  else if (target.dataset?.scope !== undefined) top.toggle(snapshot);
  else return;
  draw();
});

tick();
