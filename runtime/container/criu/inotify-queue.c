// SPDX-License-Identifier: GPL-2.0-only
/*
 * Unread inotify events. Linux can neither peek at a queue nor write to one.
 *
 * So the events are read, and then made to happen again, to stand-ins on a
 * private tmpfs that are watched under the same numbers. Removing those
 * watches would queue an IN_IGNORED for each, unless the queue is full. It is
 * therefore filled with padding first, which is read off its front at the end:
 *
 *	padding ... IN_Q_OVERFLOW, the events
 *
 * A queue that really had overflowed needs that mark at its end:
 *
 *	padding ... the events, IN_Q_OVERFLOW
 */

#include <fcntl.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "linux/mount.h"

#include "fsnotify.h"
#include "inotify-queue.h"
#include "inotify-state.h"
#include "log.h"
#include "util.h"
#include "xmalloc.h"

#undef LOG_PREFIX
#define LOG_PREFIX "fsnotify: "

/* The size of an event without a name. */
#define BARE ((int)sizeof(struct inotify_event))
/* A mask that nothing here sets off. */
#define QUIET IN_UNMOUNT
#define ASIDE "aside"

struct event {
	int wd;
	u32 kind;
	u32 cookie;
	bool is_dir;
	const char *name;
};

struct replay {
	int fd;
	int scratch;
	int padding;
	int padding_wd;
	int last_wd;
	struct event *events;
	int n_events;
	bool overflowed;
};

static int queued_bytes(int fd)
{
	int bytes;

	return ioctl(fd, FIONREAD, &bytes) ? -1 : bytes;
}

static int discard(int fd, int bytes)
{
	void *buf;
	int ret;

	if (bytes <= 0)
		return bytes;

	buf = xmalloc(bytes);
	ret = buf && read(fd, buf, bytes) == bytes ? 0 : -1;
	xfree(buf);
	return ret;
}

static bool same_event(struct event *a, struct event *b)
{
	return a->wd == b->wd && a->kind == b->kind && a->is_dir == b->is_dir && !strcmp(a->name, b->name);
}

/* Gives each event one kind, and drops the repeats that the kernel would merge. */
static int parse_events(struct replay *r, ProtobufCBinaryData *unread)
{
	struct inotify_event *raw;
	size_t at;
	u32 kind;

	for (at = 0; at + BARE <= unread->len; at += BARE + raw->len) {
		raw = (void *)(unread->data + at);
		r->overflowed |= raw->mask & IN_Q_OVERFLOW;
		r->last_wd = max(r->last_wd, raw->wd);

		for (kind = 1; kind <= IN_IGNORED; kind <<= 1) {
			struct event e = { raw->wd, kind, raw->cookie, raw->mask & IN_ISDIR, raw->len ? raw->name : "" };

			if (!(raw->mask & kind & (IN_ALL_EVENTS | IN_IGNORED)))
				continue;
			if (r->n_events && same_event(&e, &r->events[r->n_events - 1]))
				continue;
			if (xrealloc_safe(&r->events, (r->n_events + 1) * sizeof(e)))
				return -1;
			r->events[r->n_events++] = e;
		}
	}
	return 0;
}

static int make(struct replay *r, const char *path, bool is_dir)
{
	int ret = is_dir ? mkdirat(r->scratch, path, 0700) : mknodat(r->scratch, path, S_IFREG | 0600, 0);

	return ret && errno != EEXIST ? -1 : 0;
}

static int unmake(struct replay *r, const char *path)
{
	if (!unlinkat(r->scratch, path, 0) || errno == ENOENT)
		return 0;
	return unlinkat(r->scratch, path, AT_REMOVEDIR);
}

static int watch(struct replay *r, const char *name, int wd, u32 mask)
{
	char path[64];

	snprintf(path, sizeof(path), "/proc/self/fd/%d/%s", r->scratch, name);
	if (wd && ioctl(r->fd, INOTIFY_IOC_SETNEXTWD, wd))
		return -1;
	return inotify_add_watch(r->fd, path, mask);
}

/* A watch's stand-in is named by its number. */
static int listen_for(struct replay *r, int wd, u32 mask)
{
	char name[16];

	snprintf(name, sizeof(name), "%d", wd);
	return watch(r, name, wd, mask) == wd ? 0 : -1;
}

static void path_of(struct event *e, char *path)
{
	snprintf(path, PATH_MAX, "%d%s%s", e->wd, *e->name ? "/" : "", e->name);
}

static int prepare_scratch(struct replay *r)
{
	int fs = cr_fsopen("tmpfs", FSOPEN_CLOEXEC), pass, i;
	char name[16];

	if (fs >= 0 && !cr_fsconfig(fs, FSCONFIG_CMD_CREATE, NULL, NULL, 0))
		r->scratch = cr_fsmount(fs, 0, 0);
	close_safe(&fs);
	if (r->scratch < 0)
		return -1;

	/* A stand-in is a directory if any of its events needs one. */
	for (pass = 0; pass < 2; pass++) {
		for (i = 0; i < r->n_events; i++) {
			struct event *e = &r->events[i];
			bool is_dir = e->is_dir || *e->name;

			snprintf(name, sizeof(name), "%d", e->wd);
			if ((pass || is_dir) && make(r, name, is_dir))
				return -1;
		}
	}

	r->padding = openat(r->scratch, "padding", O_RDWR | O_CREAT, 0600);
	return r->padding < 0 ? -1 : 0;
}

/* Equal neighbours would be merged, so two kinds take turns. */
static int pad(struct replay *r, int count)
{
	char byte = 0;
	int i;

	for (i = 0; i < count; i++)
		if ((i % 2 ? pread(r->padding, &byte, 1, 0) : pwrite(r->padding, &byte, 1, 0)) != 1)
			return -1;
	return 0;
}

/* Pads an empty queue until it overflows, and returns how many events it can hold. */
static int fill(struct replay *r)
{
	int sent = 0, held;

	do {
		/* Counting walks the whole queue, so the steps are large. */
		if (pad(r, 4100) || (held = queued_bytes(r->fd)) < 0)
			return -1;
		sent += 4100;
	} while (held / BARE == sent);

	return held / BARE - 1;
}

static int open_and_close(struct replay *r, const char *path, int flags)
{
	int fd = openat(r->scratch, path, flags);

	return fd < 0 ? -1 : close(fd);
}

static int cause(struct replay *r, struct event *e, const char *path)
{
	struct timespec omit = { .tv_nsec = UTIME_OMIT }, now = { .tv_nsec = UTIME_NOW };

	switch (e->kind) {
	case IN_ACCESS:
		return utimensat(r->scratch, path, (struct timespec[]){ now, omit }, 0);
	case IN_MODIFY:
		return utimensat(r->scratch, path, (struct timespec[]){ omit, now }, 0);
	case IN_ATTRIB:
		return fchmodat(r->scratch, path, 0700, 0);
	case IN_OPEN:
	case IN_CLOSE_NOWRITE:
		return open_and_close(r, path, O_RDONLY);
	case IN_CLOSE_WRITE:
		return open_and_close(r, path, O_WRONLY);
	case IN_CREATE:
		return make(r, path, e->is_dir);
	case IN_DELETE:
	case IN_DELETE_SELF:
		return unmake(r, path);
	case IN_MOVED_FROM:
		return renameat(r->scratch, path, r->scratch, ASIDE);
	case IN_MOVED_TO:
		return make(r, ASIDE, e->is_dir) ?: renameat(r->scratch, ASIDE, r->scratch, path);
	case IN_MOVE_SELF:
		if (renameat(r->scratch, path, r->scratch, ASIDE) || watch(r, ASIDE, e->wd, QUIET) != e->wd)
			return -1;
		return renameat(r->scratch, ASIDE, r->scratch, path);
	default:
		return inotify_rm_watch(r->fd, e->wd);
	}
}

static int replay_event(struct replay *r, struct event *e)
{
	char path[PATH_MAX];

	path_of(e, path);

	/* IN_DELETE_SELF has brought its own IN_IGNORED. */
	if (e->kind == IN_IGNORED && faccessat(r->scratch, path, F_OK, 0))
		return 0;

	if (*e->name && !(e->kind & (IN_CREATE | IN_MOVED_TO)) && make(r, path, e->is_dir))
		return -1;
	if (listen_for(r, e->wd, e->kind | QUIET) || cause(r, e, path))
		return -1;
	if (e->kind & (IN_DELETE_SELF | IN_IGNORED))
		return 0;
	if (listen_for(r, e->wd, QUIET))
		return -1;
	return *e->name ? unmake(r, path) ?: unmake(r, ASIDE) : 0;
}

/* One rename gives both events one cookie. */
static int replay_rename(struct replay *r, struct event *from, struct event *to)
{
	char old[PATH_MAX], new[PATH_MAX];

	path_of(from, old);
	path_of(to, new);
	return make(r, old, from->is_dir) || listen_for(r, from->wd, IN_MOVE) || listen_for(r, to->wd, IN_MOVE) ||
	       renameat(r->scratch, old, r->scratch, new) || listen_for(r, from->wd, QUIET) ||
	       listen_for(r, to->wd, QUIET) || unmake(r, new);
}

static int replay_events(struct replay *r)
{
	struct event *e, *end = r->events + r->n_events;

	for (e = r->events; e < end; e++) {
		bool paired = e + 1 < end && e->kind == IN_MOVED_FROM && e[1].kind == IN_MOVED_TO &&
			      e->cookie == e[1].cookie;

		if (paired ? replay_rename(r, e, e + 1) : replay_event(r, e))
			return -1;
		e += paired;
	}
	return 0;
}

/* The instance must have no watches. It has none afterwards either. */
static int rebuild_queue(struct replay *r)
{
	int room, ahead, i;

	/* A running task's next number may be higher than any that is in use. */
	r->padding_wd = watch(r, "padding", 0, QUIET);
	if (r->padding_wd < 0 || inotify_rm_watch(r->fd, r->padding_wd))
		return -1;
	r->padding_wd = watch(r, "padding", max(r->padding_wd, r->last_wd + 1), IN_ACCESS | IN_MODIFY);
	if (r->padding_wd < 0 || discard(r->fd, queued_bytes(r->fd)) || (room = fill(r)) < 0)
		return -1;

	ahead = max(room - r->n_events, 0);
	if (r->overflowed || !ahead) {
		if (discard(r->fd, queued_bytes(r->fd)) || pad(r, ahead))
			return -1;
	} else if (discard(r->fd, (r->n_events + 1) * BARE)) {
		return -1;
	}

	if (replay_events(r))
		return -1;

	inotify_rm_watch(r->fd, r->padding_wd);
	for (i = 0; i < r->n_events; i++)
		inotify_rm_watch(r->fd, r->events[i].wd);

	return discard(r->fd, ahead * BARE);
}

static InotifyWdEntry *nth_watch(InotifyFileEntry *ie, size_t n)
{
	if (n < ie->n_wd)
		return ie->wd[n];
	return n - ie->n_wd < ie->n_held_wd ? ie->held_wd[n - ie->n_wd] : NULL;
}

int inotify_replay_queue(int fd, InotifyFileEntry *ie)
{
	struct replay r = { .fd = fd, .scratch = -1, .padding = -1 };
	InotifyWdEntry *we;
	int ret = -1;
	size_t i;

	if (parse_events(&r, &ie->unread) || prepare_scratch(&r))
		goto out;

	for (i = 0; (we = nth_watch(ie, i)); i++) {
		r.last_wd = max(r.last_wd, (int)we->wd);
		inotify_rm_watch(fd, we->wd);
	}

	ret = rebuild_queue(&r);

	for (i = 0; (we = nth_watch(ie, i)); i++)
		ret |= inotify_set_watch(fd, we);
	ret |= ioctl(fd, INOTIFY_IOC_SETNEXTWD, max(r.padding_wd, r.last_wd + 1));
out:
	if (ret)
		pr_perror("Can't put back the unread inotify events of process %d", ie->pid);
	close_safe(&r.padding);
	close_safe(&r.scratch);
	xfree(r.events);
	return ret;
}

int inotify_save_queue(int fd, InotifyFileEntry *ie, int bytes)
{
	size_t i;

	if (!bytes)
		return 0;

	if (!ie->has_pid) {
		pr_err("An inotify descriptor with unread events is on its way through a socket\n");
		return -1;
	}

	for (i = 0; i < ie->n_wd; i++) {
		if (!ie->wd[i]->f_handle->path) {
			pr_err("Process %d has unread inotify events, and watches a file with no path\n", ie->pid);
			return -1;
		}
	}

	ie->has_unread = true;
	ie->unread.len = bytes;
	ie->unread.data = xmalloc(bytes);
	if (!ie->unread.data || read(fd, ie->unread.data, bytes) != bytes) {
		pr_perror("Can't read the inotify events of process %d", ie->pid);
		return -1;
	}

	return inotify_replay_queue(fd, ie);
}
