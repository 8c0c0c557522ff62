<?php
require 'check.php';

// The second object takes over the first one's connection, which it checks with ECHO.
$redis = new Redis();
$redis->pconnect($host, $port);
$id = $redis->rawCommand('CLIENT', 'ID');
unset($redis);
$redis = new Redis();
$redis->pconnect($host, $port);
equal(is_int($id), true);
equal($redis->rawCommand('CLIENT', 'ID'), $id);

equal($redis->mset($users), true);
equal($redis->mget([...array_keys($users), 'absent']), [...array_values($users), false]);
equal($redis->pipeline()->get('user:1')->get('user:2')->get('user:3')->exec(), ['name 1', 'name 2', 'name 3']);
equal($redis->multi()->hSet('cart', 'apples', 2)->expire('cart', 3600)->hGetAll('cart')->exec(), [1, true, ['apples' => '2']]);
equal($redis->ttl('cart') > 3400, true);
equal((int) $redis->info()['redis_version'] >= 7, true);

$sha = $redis->script('load', "return redis.call('GET', KEYS[1])");
foreach ($users as $key => $name) {
    equal($redis->evalSha($sha, [$key], 1), $name);
}

$scanned = [];
$cursor = null;
do {
    array_push($scanned, ...($redis->scan($cursor, 'user:*') ?: []));
} while ($cursor != 0);
natsort($scanned);
equal(array_values(array_unique($scanned)), array_keys($users));

equal($redis->del(array_keys($users)), 30);
checkSessions('redis', "tcp://$host:$port");
echo "done\n";
