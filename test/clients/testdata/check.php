<?php
[, $host, $port] = $argv;
$port = (int) $port;

// Enough keys to reach every shard.
$users = [];
for ($i = 0; $i < 30; $i++) {
    $users["user:$i"] = "name $i";
}

function equal(mixed $got, mixed $want): void
{
    if ($got !== $want) {
        throw new Exception('got ' . json_encode($got) . ', want ' . json_encode($want));
    }
}

function checkSessions(string $handler, string $path): void
{
    ini_set('session.save_handler', $handler);
    ini_set('session.save_path', $path);
    session_start();
    $_SESSION['user'] = 7;
    session_write_close();
    $_SESSION = [];
    session_start();
    equal($_SESSION, ['user' => 7]);
    session_destroy();
    session_start();
    equal($_SESSION, []);
    session_write_close();
}
