// SPDX-License-Identifier: GPL-2.0-only
/*
 * POSIX message queues, their messages and their descriptors.
 *
 * A descriptor is stored as one of /dev/null with a note, so that a CRIU which
 * knows nothing of queues can still restore the rest.
 */

#include <dirent.h>
#include <fcntl.h>
#include <mqueue.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "linux/mount.h"

#include "fdstore.h"
#include "imgset.h"
#include "log.h"
#include "namespaces.h"
#include "posix-mqueue.h"
#include "protobuf.h"
#include "util.h"
#include "xmalloc.h"

#undef LOG_PREFIX
#define LOG_PREFIX "mqueue: "

/* In a dump, a queue that has lost its name, and a descriptor. In a restore, any queue, and its place in the fdstore. */
struct known_queue {
	struct known_queue *next;
	u64 ino;
	int handle;
};

static struct known_queue *known_queues;

static struct known_queue *find_queue(u64 ino)
{
	struct known_queue *q = known_queues;

	while (q && q->ino != ino)
		q = q->next;
	return q;
}

static int note_queue(u64 ino, int handle)
{
	struct known_queue *q;

	if (handle < 0 || !(q = xmalloc(sizeof(*q))))
		return -1;
	*q = (struct known_queue){ known_queues, ino, handle };
	known_queues = q;
	return 0;
}

static int dump_one_mqueue_fd(int lfd, u32 id, const struct fd_parms *p)
{
	RegFileEntry rfe = REG_FILE_ENTRY__INIT;
	FileEntry fe = FILE_ENTRY__INIT;

	if (!p->stat.st_nlink && !find_queue(p->stat.st_ino) && note_queue(p->stat.st_ino, dup(lfd)))
		return -1;

	rfe.id = id;
	rfe.flags = p->flags;
	rfe.fown = (FownEntry *)&p->fown;
	rfe.name = "/dev/null";
	rfe.has_mqueue_ino = true;
	rfe.mqueue_ino = p->stat.st_ino;

	fe.type = FD_TYPES__REG;
	fe.id = id;
	fe.reg = &rfe;
	return pb_write_one(img_from_set(glob_imgset, CR_FD_FILES), &fe, PB_FILE);
}

const struct fdtype_ops mqueue_dump_ops = {
	.type = FD_TYPES__REG,
	.dump = dump_one_mqueue_fd,
};

static int send_messages(int fd, MqueueEntry *me)
{
	size_t i;

	for (i = 0; i < me->n_messages; i++) {
		MqueueMessage *m = me->messages[i];

		if (syscall(SYS_mq_timedsend, fd, m->data.data, m->data.len, m->priority, NULL)) {
			pr_perror("Can't put a message back in the queue /%s", me->name);
			return -1;
		}
	}
	return 0;
}

/* Linux cannot peek at a message, so they are all taken and sent again. */
static int copy_messages(int fd, MqueueEntry *me, size_t count)
{
	MqueueMessage *messages = xzalloc((count + 1) * sizeof(*messages));
	u8 *room = xmalloc((count + 1) * me->max_size);

	me->messages = xmalloc((count + 1) * sizeof(*me->messages));
	if (!messages || !room || !me->messages)
		return -1;

	while (me->n_messages < count) {
		MqueueMessage *m = &messages[me->n_messages];
		long len;

		mqueue_message__init(m);
		len = syscall(SYS_mq_timedreceive, fd, room, me->max_size, &m->priority, NULL);
		if (len < 0) {
			pr_perror("Can't read the message queue /%s", me->name);
			break;
		}
		m->data = (ProtobufCBinaryData){ .len = len, .data = room };
		room += len;
		me->messages[me->n_messages++] = m;
	}

	return send_messages(fd, me) || me->n_messages < count ? -1 : 0;
}

/* Closes @fd. What it allocates lasts until the namespace's dumper exits. */
static int dump_queue(IpcVarEntry *var, int fd, const char *name)
{
	MqueueEntry *me = xmalloc(sizeof(*me));
	char status[128] = "", *notified;
	struct mq_attr attr;
	struct stat st;
	int ret = -1;

	if (!me || fd < 0 || fstat(fd, &st) || syscall(SYS_mq_getsetattr, fd, NULL, &attr) ||
	    read(fd, status, sizeof(status) - 1) < 0 || !(notified = strstr(status, "NOTIFY_PID:"))) {
		pr_perror("Can't examine the message queue /%s", name);
		goto out;
	}

	/* Linux tells neither the value nor the socket that it would be sent. */
	if (atoi(notified + strlen("NOTIFY_PID:"))) {
		pr_err("A process awaits an mq_notify() of the message queue /%s, which can't be saved\n", name);
		goto out;
	}

	mqueue_entry__init(me);
	me->ino = st.st_ino;
	me->name = xstrdup(name);
	me->deleted = !st.st_nlink;
	me->mode = st.st_mode & 07777;
	me->uid = userns_uid(st.st_uid);
	me->gid = userns_gid(st.st_gid);
	me->max_messages = attr.mq_maxmsg;
	me->max_size = attr.mq_msgsize;
	if (!me->name || xrealloc_safe(&var->mqueues, (var->n_mqueues + 1) * sizeof(me)))
		goto out;

	var->mqueues[var->n_mqueues++] = me;
	ret = copy_messages(fd, me, attr.mq_curmsgs);
out:
	close_safe(&fd);
	return ret;
}

static DIR *list_queues(void)
{
	int fs = cr_fsopen("mqueue", FSOPEN_CLOEXEC), mnt = -1;

	if (fs >= 0 && !cr_fsconfig(fs, FSCONFIG_CMD_CREATE, NULL, NULL, 0))
		mnt = cr_fsmount(fs, 0, 0);
	close_safe(&fs);

	/* The mount goes with its descriptor, which is left for the exit to close. */
	return mnt < 0 ? NULL : fdopendir(openat(mnt, ".", O_RDONLY | O_DIRECTORY));
}

int dump_mqueues(IpcVarEntry *var)
{
	struct known_queue *q;
	struct dirent *de;
	int ret = 0;
	DIR *dir;

	if (access("/proc/sys/fs/mqueue", F_OK))
		return 0;

	/* These come first, so that a restore has freed their name before a real one needs it. */
	for (q = known_queues; q; q = q->next)
		if (dump_queue(var, __open_proc(PROC_SELF, 0, O_RDWR | O_NONBLOCK, "fd/%d", q->handle), "deleted"))
			return -1;

	dir = list_queues();
	if (!dir) {
		pr_perror("Can't list the message queues");
		return -1;
	}

	while (!ret && (de = readdir(dir)))
		if (!dir_dots(de))
			ret = dump_queue(var, openat(dirfd(dir), de->d_name, O_RDWR | O_NONBLOCK), de->d_name);

	closedir(dir);
	return ret;
}

static int restore_queue(MqueueEntry *me)
{
	struct mq_attr attr = { .mq_maxmsg = me->max_messages, .mq_msgsize = me->max_size };
	int fd, ret = -1;

	fd = syscall(SYS_mq_open, me->name, O_CREAT | O_EXCL | O_RDWR | O_NONBLOCK, 0600, &attr);
	if (fd < 0 && errno == EMFILE)
		pr_err("No room for the message queue /%s: raise RLIMIT_MSGQUEUE\n", me->name);
	else if (fd < 0 || fchown(fd, me->uid, me->gid) || fchmod(fd, me->mode) ||
		 (me->deleted && syscall(SYS_mq_unlink, me->name)))
		pr_perror("Can't make the message queue /%s", me->name);
	else
		ret = send_messages(fd, me) ?: note_queue(me->ino, fdstore_add(fd));

	close_safe(&fd);
	return ret;
}

int restore_mqueues(IpcVarEntry *var)
{
	size_t i;

	for (i = 0; i < var->n_mqueues; i++)
		if (restore_queue(var->mqueues[i]))
			return -1;
	return 0;
}

int open_mqueue(RegFileEntry *rfe)
{
	struct known_queue *q = find_queue(rfe->mqueue_ino);
	int stored = q ? fdstore_get(q->handle) : -1, fd;

	if (stored < 0) {
		pr_err("The message queue of file %#x is not in the images\n", rfe->id);
		return -1;
	}

	fd = __open_proc(PROC_SELF, 0, rfe->flags, "fd/%d", stored);
	close(stored);
	return fd;
}
