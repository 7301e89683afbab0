// SPDX-License-Identifier: GPL-2.0-only
/*
 * The state of an inotify instance that must be put back last. A restore makes
 * and unlinks files, which would end a watch on a deleted file or fire one
 * that has IN_ONESHOT.
 */

#include <dirent.h>
#include <fcntl.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "fsnotify.h"
#include "inode-search.h"
#include "inotify-queue.h"
#include "inotify-state.h"
#include "log.h"
#include "pstree.h"
#include "util.h"
#include "xmalloc.h"

#undef LOG_PREFIX
#define LOG_PREFIX "fsnotify: "

#define WATCH_FLAGS (IN_ONESHOT | IN_EXCL_UNLINK)

/* A link in /proc/<pid> to a deleted name. */
struct holder {
	struct holder *next;
	struct stat st;
	pid_t pid;
	char link[];
};

static struct holder *holders;

/* A task's entry has its pid only once the task is dumped. */
static pid_t virtual_pid(pid_t real)
{
	FILE *status = fopen_proc(real, "status");
	char line[256];
	pid_t pid = -1;

	if (!status)
		return -1;
	while (fgets(line, sizeof(line), status))
		if (!strncmp(line, "NSpid:\t", 7))
			pid = atoi(strrchr(line, '\t'));
	fclose(status);
	return pid;
}

static void note_holder(pid_t pid, const char *link)
{
	char path[PATH_MAX], target[PATH_MAX] = "";
	struct holder *h;
	struct stat st;
	ssize_t len;

	snprintf(path, sizeof(path), "/proc/%d/%s", pid, link);
	len = readlink(path, target, sizeof(target) - 1);
	if (len < 0 || !strip_deleted(target, len) || stat(path, &st))
		return;

	h = xmalloc(sizeof(*h) + strlen(link) + 1);
	if (!h)
		return;
	*h = (struct holder){ .next = holders, .st = st, .pid = pid };
	strcpy(h->link, link);
	holders = h;
}

static void note_holders_in(pid_t pid, const char *folder)
{
	DIR *dir = opendir_proc(pid, "%s", folder);
	char link[PATH_MAX];
	struct dirent *de;

	if (!dir)
		return;
	while ((de = readdir(dir))) {
		snprintf(link, sizeof(link), "%s/%s", folder, de->d_name);
		note_holder(pid, link);
	}
	closedir(dir);
}

static void collect_holders(void)
{
	static bool collected;
	struct pstree_item *item;

	if (collected)
		return;
	collected = true;

	/* The last to be noted is preferred, and a mapping's link is the least lasting. */
	for_each_pstree_item(item)
		if (task_alive(item))
			note_holders_in(item->pid->real, "map_files");

	for_each_pstree_item(item) {
		if (!task_alive(item))
			continue;
		note_holder(item->pid->real, "cwd");
		note_holder(item->pid->real, "exe");
		note_holders_in(item->pid->real, "fd");
	}
}

bool inotify_find_holder(InotifyWdEntry *we, bool *has_links)
{
	struct holder *h;

	collect_holders();
	for (h = holders; h; h = h->next) {
		if (h->st.st_ino != we->i_ino || h->st.st_dev != kdev_to_odev(we->s_dev))
			continue;

		we->has_holder_pid = true;
		we->holder_pid = virtual_pid(h->pid);
		we->holder_link = h->link;
		*has_links = h->st.st_nlink;
		return true;
	}
	return false;
}

int inotify_note_owner(InotifyFileEntry *ie, pid_t pid, int fd)
{
	pid_t virt = virtual_pid(pid);

	/* CRIU itself holds an instance that was on its way through a socket. */
	if (pid == getpid())
		return 0;

	ie->has_pid = ie->has_fd = true;
	ie->pid = virt;
	ie->fd = fd;
	return virt < 0 ? -1 : 0;
}

static int open_watched(InotifyWdEntry *we)
{
	char path[PATH_MAX];
	int root, fd;

	if (we->holder_link) {
		struct pstree_item *item;

		for_each_pstree_item(item)
			if (task_alive(item) && virtual_pid(item->pid->real) == we->holder_pid)
				return open_proc_path(item->pid->real, "%s", we->holder_link);
		return -1;
	}

	snprintf(path, sizeof(path), "/proc/%d/root", root_item->pid->real);
	root = open(path, O_PATH);
	if (root < 0)
		return -1;
	fd = open_in_root(root, we->f_handle->path ?: "", O_PATH | O_NOFOLLOW);
	close(root);
	return fd;
}

int inotify_set_watch(int fd, InotifyWdEntry *we)
{
	/* Every watch has IN_UNMOUNT, and a mask may not be empty. */
	u32 mask = (we->mask & (IN_ALL_EVENTS | WATCH_FLAGS)) | IN_UNMOUNT;
	int target = open_watched(we), ret = 0;
	char path[PSFDS];

	snprintf(path, sizeof(path), "/proc/self/fd/%d", target);
	if (target < 0 || ioctl(fd, INOTIFY_IOC_SETNEXTWD, we->wd) || inotify_add_watch(fd, path, mask) != we->wd) {
		pr_perror("Can't watch %s", we->holder_link ?: we->f_handle->path);
		ret = -1;
	}
	close_safe(&target);
	return ret;
}

static int set_late_watches(int fd, InotifyFileEntry *ie)
{
	u32 last = 0;
	size_t i;

	for (i = 0; i < ie->n_wd; i++) {
		last = max(last, ie->wd[i]->wd);
		if ((ie->wd[i]->mask & WATCH_FLAGS) && inotify_set_watch(fd, ie->wd[i]))
			return -1;
	}

	for (i = 0; i < ie->n_held_wd; i++) {
		last = max(last, ie->held_wd[i]->wd);
		if (inotify_set_watch(fd, ie->held_wd[i]))
			return -1;
	}

	return ioctl(fd, INOTIFY_IOC_SETNEXTWD, last + 1);
}

int inotify_restore_late(InotifyFileEntry *ie)
{
	struct pstree_item *owner;
	int pidfd, fd, ret;

	if (!ie->has_pid)
		return 0;

	owner = pstree_item_by_virt(ie->pid);
	pidfd = owner ? syscall(SYS_pidfd_open, owner->pid->real, 0) : -1;
	fd = syscall(SYS_pidfd_getfd, pidfd, ie->fd, 0);
	close_safe(&pidfd);
	if (fd < 0) {
		pr_perror("Can't get inotify fd %d of %d", ie->fd, ie->pid);
		return -1;
	}

	if (ie->has_unread)
		ret = inotify_replay_queue(fd, ie);
	else
		ret = set_late_watches(fd, ie);
	close(fd);
	return ret;
}
