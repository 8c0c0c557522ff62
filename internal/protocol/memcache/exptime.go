package memcache

// MaxRelativeExptime is the most seconds that memcached does not read as a date.
const MaxRelativeExptime = 30 * 24 * 60 * 60
