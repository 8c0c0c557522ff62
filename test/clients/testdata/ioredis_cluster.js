import assert from "node:assert/strict";
import { once } from "node:events";
import { createInterface } from "node:readline/promises";
import { Cluster } from "ioredis";

const [host, port] = process.argv.slice(2);
const redis = new Cluster([{ host, port: Number(port) }], { shardedSubscribers: true });
await once(redis, "ready");
assert.equal(redis.nodes("master").length, 3);
const users = Array.from({ length: 30 }, (_, i) => `user:${i}`);

async function work() {
  await Promise.all(users.map((user) => redis.set(user, user)));
  assert.deepEqual(await Promise.all(users.map((user) => redis.get(user))), users);
  for (const user of users) {
    const replies = await redis.multi().set(`{${user}}:a`, 1).rename(`{${user}}:a`, `{${user}}:b`).getdel(`{${user}}:b`).exec();
    assert.deepEqual(replies.at(-1), [null, "1"]);
  }
  const pages = await Promise.all(redis.nodes("master").map((node) => node.scanStream({ count: 7 }).toArray()));
  assert.deepEqual(pages.flat(2).sort(), [...users].sort());
}

await work();
const subscriber = redis.duplicate();
await once(subscriber, "ready");
for (const channel of users.slice(0, 6)) {
  await subscriber.ssubscribe(channel);
  const [message] = await Promise.all([once(subscriber, "smessage"), redis.spublish(channel, "hello")]);
  assert.deepEqual(message.slice(0, 2), [channel, "hello"]);
}
subscriber.disconnect();

const test = createInterface({ input: process.stdin, output: process.stdout });
for (const change of ["join", "stop", "kill"]) {
  await test.question(change + "\n");
  await work();
}
test.close();
redis.disconnect();
console.log("done");
