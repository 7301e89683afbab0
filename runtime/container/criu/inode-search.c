// SPDX-License-Identifier: GPL-2.0-only
/*
 * Finds the path of an inode where the filesystem cannot tell it.
 *
 * Unlike irmap, it reads only directories, goes breadth first, stays on one
 * filesystem and remembers all that it has passed in a table of fitting size.
 */

#include <dirent.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/list.h"
#include "inode-search.h"
#include "log.h"
#include "mount.h"
#include "mount-v2.h"
#include "util.h"
#include "xmalloc.h"

#define BUCKETS 65536

struct entry {
	struct entry *next;
	struct list_head unread;
	u64 ino;
	char path[];
};

struct frontier {
	struct list_head directories;
	unsigned long entries_read;
};

struct search {
	struct search *next;
	struct mount_info *mount;
	/* They take turns, so a wrong hint at most doubles the work. */
	struct frontier near, far;
	struct entry *buckets[BUCKETS];
};

static struct search *searches;

int open_in_root(int root, const char *path, int flags)
{
	struct open_how how = { .flags = flags | O_CLOEXEC, .resolve = RESOLVE_IN_ROOT };

	return sys_openat2(root, path, &how, sizeof(how));
}

static bool stat_in_search(struct search *s, int root, const char *path, struct stat *st)
{
	int fd = open_in_root(root, path, O_PATH | O_NOFOLLOW);
	bool ok = fd >= 0 && !fstat(fd, st) && st->st_dev == kdev_to_odev(s->mount->s_dev);

	close_safe(&fd);
	return ok;
}

static struct entry *lookup(struct search *s, u64 ino)
{
	struct entry *e = s->buckets[ino % BUCKETS];

	while (e && e->ino != ino)
		e = e->next;
	return e;
}

/* A directory is queued on @frontier. */
static void note(struct search *s, u64 ino, const char *parent, const char *name, struct frontier *frontier)
{
	size_t size = strlen(parent) + strlen(name) + 2;
	struct entry *e;

	if (lookup(s, ino) || size > PATH_MAX)
		return;

	e = xmalloc(sizeof(*e) + size);
	if (!e)
		return;

	sprintf(e->path, "%s%s%s", parent, *name && strcmp(parent, "/") ? "/" : "", name);
	e->ino = ino;
	e->next = s->buckets[ino % BUCKETS];
	s->buckets[ino % BUCKETS] = e;
	if (frontier)
		list_add_tail(&e->unread, &frontier->directories);
}

static void start_at(struct search *s, int root, const char *path, struct frontier *frontier)
{
	struct stat st;

	if (stat_in_search(s, root, path, &st) && S_ISDIR(st.st_mode))
		note(s, st.st_ino, path, "", frontier);
}

static void read_next_directory(struct search *s, int root, struct frontier *frontier)
{
	struct entry *e = list_first_entry(&frontier->directories, struct entry, unread);
	struct dirent *de;
	struct stat st;
	DIR *dir;
	int fd;

	list_del(&e->unread);

	fd = open_in_root(root, e->path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_NOATIME);
	if (fd < 0 || fstat(fd, &st) || st.st_dev != kdev_to_odev(s->mount->s_dev) || !(dir = fdopendir(fd))) {
		close_safe(&fd);
		return;
	}

	while ((de = readdir(dir))) {
		bool maybe_dir = de->d_type == DT_DIR || de->d_type == DT_UNKNOWN;

		frontier->entries_read++;
		if (!dir_dots(de))
			note(s, de->d_ino, e->path, de->d_name, maybe_dir ? frontier : NULL);
	}
	closedir(dir);
}

static struct search *search_of(unsigned int s_dev)
{
	struct mount_info *mount;
	struct search *s;

	for (s = searches; s; s = s->next)
		if (s->mount->s_dev == s_dev)
			return s;

	mount = lookup_mnt_sdev(s_dev);
	if (!mount || !(s = xzalloc(sizeof(*s))))
		return NULL;

	s->mount = mount;
	INIT_LIST_HEAD(&s->near.directories);
	INIT_LIST_HEAD(&s->far.directories);
	s->next = searches;
	searches = s;
	return s;
}

char *search_inode(unsigned int s_dev, u64 ino, const char *near)
{
	struct search *s = search_of(s_dev);
	struct entry *e;
	struct stat st;
	int root;

	if (!s || (root = mntns_get_root_fd(s->mount->nsid)) < 0)
		return NULL;

	if (!lookup(s, ino)) {
		start_at(s, root, s->mount->ns_mountpoint + 1, &s->far);
		start_at(s, root, near, &s->near);
	}

	while (!(e = lookup(s, ino))) {
		bool has_near = !list_empty(&s->near.directories), has_far = !list_empty(&s->far.directories);

		if (has_near && (!has_far || s->near.entries_read <= s->far.entries_read))
			read_next_directory(s, root, &s->near);
		else if (has_far)
			read_next_directory(s, root, &s->far);
		else
			return NULL;
	}

	return stat_in_search(s, root, e->path, &st) && st.st_ino == ino ? e->path : NULL;
}
