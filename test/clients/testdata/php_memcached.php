<?php
require 'check.php';

$cache = new Memcached();
$cache->setOption(Memcached::OPT_BINARY_PROTOCOL, (bool) getenv('BINARY'));
if (getenv('CACHE_USER')) {
    $cache->setSaslAuthData(getenv('CACHE_USER'), getenv('CACHE_PASSWORD'));
    ini_set('memcached.sess_sasl_username', getenv('CACHE_USER'));
    ini_set('memcached.sess_sasl_password', getenv('CACHE_PASSWORD'));
}
$cache->addServer($host, $port);

equal($cache->setMulti($users, 3600), true);
equal($cache->getMulti([...array_keys($users), 'absent']), $users);

$page = ['title' => 'Home', 'body' => str_repeat('x', 200000)];
equal([$cache->add('page', $page), $cache->add('page', 'other'), $cache->get('page')], [true, false, $page]);
$token = $cache->get('user:1', null, Memcached::GET_EXTENDED)['cas'];
equal([$cache->cas($token, 'user:1', 'first'), $cache->cas($token, 'user:1', 'second')], [true, false]);
equal($cache->get('user:1'), 'first');
$cache->set('visits', 1);
equal([$cache->increment('visits', 5), $cache->decrement('visits'), $cache->touch('visits', 3600)], [6, 5, true]);
equal([$cache->delete('visits'), $cache->get('visits'), $cache->getResultCode()], [true, false, Memcached::RES_NOTFOUND]);

equal((int) $cache->getVersion()["$host:$port"] >= 1, true);
equal($cache->getStats()["$host:$port"]['curr_connections'] > 0, true);
equal($cache->flush(), true);
equal($cache->getMulti(array_keys($users)), []);
equal($cache->quit(), true);

equal((bool) ini_get('memcached.sess_binary_protocol'), true);
checkSessions('memcached', "$host:$port");
echo "done\n";
