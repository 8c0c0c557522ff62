// Turns the counters of successive snapshots into rates.

export const historySeconds = 60;
// Across a longer gap, such as a hidden tab, a rate would be an average of old times.
const longestGap = 10;

function ratesBetween(before, now, seconds) {
  const grown = (name) => (before && now && now[name] >= before[name] ? now[name] - before[name] : NaN);
  return {
    requests: grown("requests") / seconds,
    errors: grown("errors") / seconds,
    hitRatio: grown("hits") / (grown("hits") + grown("misses")),
    latency: grown("seconds") / grown("timed"),
  };
}

// Names are the operator's, and one such as "constructor" must not find Object's.
export const own = (object, name) => (object && Object.hasOwn(object, name) ? object[name] : undefined);

export class Traffic {
  #samples = [];

  add({ clock, loads }) {
    const gap = clock - this.#samples.at(-1)?.clock;
    if (gap === 0) return;
    if (gap < 0 || gap > longestGap) this.#samples = [];
    this.#samples = [...this.#samples.filter((sample) => clock - sample.clock <= historySeconds), { clock, loads }];
  }

  #load(i, pool, server) {
    const load = own(this.#samples[i]?.loads, pool);
    return server === undefined ? load : own(load?.servers, server);
  }

  #rates(i, pool, server) {
    const seconds = this.#samples[i].clock - this.#samples[i - 1]?.clock;
    return ratesBetween(this.#load(i - 1, pool, server), this.#load(i, pool, server), seconds);
  }

  // now gives a server's rates, or with no server the pool's.
  now(pool, server) {
    const last = this.#samples.length - 1;
    return { ...this.#rates(last, pool, server), breakerOpen: Boolean(this.#load(last, pool, server)?.breaker_open) };
  }

  // sums gives the rates that a pool's ledger is made of. Its servers include replicas, and those that keys are leaving.
  sums(pool) {
    const [before, now] = [this.#load(this.#samples.length - 2, pool), this.#load(this.#samples.length - 1, pool)];
    const seconds = this.#samples.at(-1).clock - this.#samples.at(-2)?.clock;
    return {
      requests: this.now(pool).requests,
      servers: Object.keys(now?.servers ?? {}).reduce((sum, server) => sum + (this.now(pool, server).requests || 0), 0),
      counted: (metric) => Math.max((now?.counted[metric] ?? 0) - (before?.counted[metric] ?? 0), 0) / seconds,
    };
  }

  history(pool, server) {
    const latest = this.#samples.at(-1).clock;
    return this.#samples
      .map(({ clock }, i) => ({ age: latest - clock, value: this.#rates(i, pool, server).requests }))
      .filter(({ value }) => !Number.isNaN(value));
  }
}
