import assert from "node:assert/strict";
import { once } from "node:events";
import Redis from "ioredis";
import { RateLimiterRedis } from "rate-limiter-flexible";

const [host, port] = process.argv.slice(2);
const redis = new Redis(Number(port), host);
await once(redis, "ready");

// ioredis sends the limiter's script once, then its hash whichever shard a key is on.
const limiter = new RateLimiterRedis({ storeClient: redis, points: 2, duration: 3600 });
const users = Array.from({ length: 30 }, (_, i) => `user:${i}`);
for (const user of users) {
  assert.equal((await limiter.consume(user)).remainingPoints, 1);
  assert.equal((await limiter.consume(user)).remainingPoints, 0);
  await assert.rejects(limiter.consume(user), (refusal) => refusal.msBeforeNext > 3400_000);
  assert.equal((await limiter.get(user)).consumedPoints, 3);
}
assert.equal(await limiter.delete(users[0]), true);
assert.equal(await limiter.get(users[0]), null);

assert.deepEqual(await redis.pipeline(users.map((user) => ["set", user, user])).exec(), users.map(() => [null, "OK"]));
assert.deepEqual(await redis.mget(users), users);
assert.deepEqual(new Set((await redis.scanStream({ match: "user:*" }).toArray()).flat()), new Set(users));

const subscriber = redis.duplicate();
await subscriber.subscribe("news");
const [message] = await Promise.all([once(subscriber, "message"), redis.publish("news", "hello")]);
assert.deepEqual(message, ["news", "hello"]);

await Promise.all([subscriber.quit(), redis.quit()]);
console.log("done");
