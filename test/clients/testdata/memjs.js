import assert from "node:assert/strict";
import memjs from "memjs";

const { CACHE_USER: username, CACHE_PASSWORD: password } = process.env;
const cache = memjs.Client.create(process.argv.slice(2).join(":"), username ? { username, password } : {});
const text = async (key) => (await cache.get(key)).value?.toString();

const users = Array.from({ length: 30 }, (_, i) => `user:${i}`);
await Promise.all(users.map((user) => cache.set(user, user, { expires: 3600 })));
assert.deepEqual(await Promise.all([...users, "absent"].map(text)), [...users, undefined]);

const page = "x".repeat(200_000);
assert.deepEqual([await cache.add("home page", page, {}), await cache.add("home page", "other", {})], [true, false]);
assert.equal(await text("home page"), page);
assert.deepEqual([await cache.replace("absent", "v", {}), await cache.replace("user:1", "b", {})], [false, true]);
assert.deepEqual([await cache.append("user:1", "c"), await text("user:1")], [true, "bc"]);
assert.equal((await cache.increment("visits", 5, { initial: 1 })).value, 1);
assert.equal((await cache.increment("visits", 5, {})).value, 6);
assert.equal((await cache.decrement("visits", 1, {})).value, 5);
assert.deepEqual([await cache.touch("visits", 60), await cache.touch("absent", 60)], [true, false]);
assert.deepEqual([await cache.delete("visits"), await cache.delete("visits")], [true, false]);

const stats = await new Promise((resolve, reject) => cache.stats((error, _, all) => (error ? reject(error) : resolve(all))));
assert.ok(stats.curr_connections > 0);
await cache.flush();
assert.equal(await text("user:2"), undefined);
cache.close();
console.log("done");
