import assert from "node:assert/strict";
import { Queue, QueueEvents, Worker } from "bullmq";

const [host, port] = process.argv.slice(2);
const connection = { host, port: Number(port) };

async function useQueue(name) {
  const queue = new Queue(name, { connection });
  const events = new QueueEvents(name, { connection, lastEventId: "0" });
  const worker = new Worker(
    name,
    async (job) => {
      if (job.name === "flaky" && job.attemptsMade === 0) throw new Error("try again");
      if (job.name === "broken") throw new Error("no such image");
      return job.data.n * 2;
    },
    { connection },
  );
  await Promise.all([events.waitUntilReady(), worker.waitUntilReady()]);

  const jobs = [
    await queue.add("plain", { n: 1 }),
    await queue.add("delayed", { n: 2 }, { delay: 100 }),
    await queue.add("flaky", { n: 3 }, { attempts: 2 }),
    ...(await queue.addBulk([4, 5].map((n) => ({ name: "bulk", data: { n } })))),
  ];
  assert.deepEqual(await Promise.all(jobs.map((job) => job.waitUntilFinished(events))), [2, 4, 6, 8, 10]);
  await assert.rejects((await queue.add("broken", {})).waitUntilFinished(events), /no such image/);
  assert.deepEqual(await queue.getJobCounts("completed", "failed", "active"), { completed: 5, failed: 1, active: 0 });

  await worker.close();
  await queue.obliterate();
  assert.equal(await queue.getJob(jobs[0].id), undefined);
  await Promise.all([events.close(), queue.close()]);
}

// The braces keep all of a queue's keys on one shard.
await Promise.all(["{mail}", "{images}", "{reports}", "{billing}"].map(useQueue));
console.log("done");
