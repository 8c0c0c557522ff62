// A Redis module whose commands the proxy's table lacks. Each passes its arguments
// to a built-in command. It declares the little that it needs of the module API.
#include <stddef.h>

typedef int (*Handler)(void *ctx, void **argv, int argc);

static void *(*Call)(void *ctx, const char *command, const char *format, ...);
static int (*ReplyWithCallReply)(void *ctx, void *reply);
static int (*ReplyWithError)(void *ctx, const char *message);
static void (*AutoMemory)(void *ctx);

static int pass(void *ctx, const char *command, void **argv, int argc) {
	AutoMemory(ctx);
	void *reply = Call(ctx, command, "v", argv, (size_t)argc);
	return reply ? ReplyWithCallReply(ctx, reply) : ReplyWithError(ctx, "ERR the call failed");
}

static int get(void *ctx, void **argv, int argc) { return pass(ctx, "GET", argv + 1, argc - 1); }
static int set(void *ctx, void **argv, int argc) { return pass(ctx, "MSET", argv + 1, argc - 1); }
static int subget(void *ctx, void **argv, int argc) { return get(ctx, argv + 1, argc - 1); }
static int subset(void *ctx, void **argv, int argc) { return set(ctx, argv + 1, argc - 1); }

int RedisModule_OnLoad(void *ctx, void **argv, int argc) {
	int (*find)(const char *name, void *into) = *(void **)ctx;
	void (*SetModuleAttribs)(void *ctx, const char *name, int version, int api);
	int (*Create)(void *ctx, const char *name, Handler, const char *flags, int first, int last, int step);
	int (*CreateSub)(void *parent, const char *name, Handler, const char *flags, int first, int last, int step);
	void *(*GetCommand)(void *ctx, const char *name);
	if (find("RedisModule_Call", &Call) || find("RedisModule_ReplyWithCallReply", &ReplyWithCallReply) ||
	    find("RedisModule_ReplyWithError", &ReplyWithError) || find("RedisModule_AutoMemory", &AutoMemory) ||
	    find("RedisModule_SetModuleAttribs", &SetModuleAttribs) || find("RedisModule_CreateCommand", &Create) ||
	    find("RedisModule_CreateSubcommand", &CreateSub) || find("RedisModule_GetCommand", &GetCommand)) {
		return 1;
	}
	SetModuleAttribs(ctx, "toy", 1, 1);
	return Create(ctx, "toy.get", get, "readonly", 1, 1, 1) ||
	       Create(ctx, "toy.set", set, "write", 1, -1, 2) ||
	       Create(ctx, "toy.unmarked", set, "", 1, 1, 1) ||
	       Create(ctx, "toy.keyless", get, "readonly", 0, 0, 0) ||
	       Create(ctx, "toy.admin", get, "admin", 1, 1, 1) ||
	       Create(ctx, "toy.movable", set, "write getkeys-api", 1, 1, 1) ||
	       Create(ctx, "toy", NULL, "", 0, 0, 0) ||
	       CreateSub(GetCommand(ctx, "toy"), "get", subget, "readonly", 2, 2, 1) ||
	       CreateSub(GetCommand(ctx, "toy"), "set", subset, "write", 2, 2, 1);
}
