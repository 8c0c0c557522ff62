import assert from "node:assert/strict";
import { once } from "node:events";
import { RedisStore } from "connect-redis";
import express from "express";
import session from "express-session";
import { createClient } from "redis";

const [host, port] = process.argv.slice(2);
const client = await createClient({ url: `redis://${host}:${port}` }).connect();

const store = new RedisStore({ client });
const site = express()
  .use(session({ store, secret: "test", resave: false, saveUninitialized: false }))
  .get("/", (request, response) => {
    request.session.views = (request.session.views ?? 0) + 1;
    response.json(request.session.views);
  })
  .listen(0, "127.0.0.1");
await once(site, "listening");
const url = `http://127.0.0.1:${site.address().port}/`;

// Enough visitors to reach every shard.
const visitors = 20;
for (let i = 0; i < visitors; i++) {
  const first = await fetch(url);
  assert.equal(await first.json(), 1);
  const cookie = first.headers.get("set-cookie").split(";")[0];
  assert.equal(await (await fetch(url, { headers: { cookie } })).json(), 2);
}
site.close();
site.closeAllConnections();
assert.deepEqual((await store.all()).map(({ views }) => views), Array(visitors).fill(2));
const [id] = await store.ids();
assert.equal(Math.round((await client.ttl(`sess:${id}`)) / 3600), 24);
await store.clear();
assert.equal(await store.length(), 0);

const [added, expires, cart] = await client.multi().hSet("cart", "apples", 2).expire("cart", 3600).hGetAll("cart").exec();
assert.deepEqual([added, expires, { ...cart }], [1, 1, { apples: "2" }]);
assert.equal(await client.eval("return redis.call('HINCRBY', KEYS[1], 'apples', 1)", { keys: ["cart"] }), 3);
await client.zAdd("scores", { value: "ada", score: 1.5 });
assert.deepEqual(await client.zRangeWithScores("scores", 0, -1), [{ value: "ada", score: 1.5 }]);

// Under RESP3 a subscribed connection still takes commands.
let deliver;
const message = new Promise((resolve) => (deliver = resolve));
await client.subscribe("news", deliver);
await client.publish("news", "hello");
assert.equal(await message, "hello");

await client.close();
console.log("done");
