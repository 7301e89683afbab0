// SPDX-License-Identifier: GPL-2.0-only
/*
 * `criu swrk holder`: a process that forks workers, and other holders, at the server's word. The first holds nothing.
 *
 * A request is two 32-bit words, a kind and a number, with descriptors. The first becomes the new process's socket.
 *
 *   'h'  a holder of at most that many MiB of the images in the second. It says how many it has loaded, or ends.
 *   'w'  a worker in the mount namespace that is the second. It writes 0 to the others: cgroup v1's `tasks` files.
 *   'W'  the same, born in the cgroup v2 that is the third.
 *
 * The first word on the new socket is the new pid, or minus an errno. Each process is the server's child.
 */

#include <errno.h>
#include <linux/sched.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "types.h"
#include "held-memory.h"
#include "holder.h"
#include "log.h"

#define MOST_DESCRIPTORS 16

struct request {
	u32 kind, mib;
	int count;
	int fds[MOST_DESCRIPTORS];
};

static void receive(struct request *request)
{
	char space[CMSG_SPACE(sizeof(request->fds))] __attribute__((aligned(sizeof(long))));
	struct iovec words = { request, 2 * sizeof(u32) };
	struct msghdr message = { .msg_iov = &words, .msg_iovlen = 1, .msg_control = space, .msg_controllen = sizeof(space) };
	struct cmsghdr *rights;

	if (TEMP_FAILURE_RETRY(recvmsg(HOLDER_SOCKET, &message, 0)) <= 0)
		_exit(0);
	rights = CMSG_FIRSTHDR(&message);
	if (!rights || message.msg_flags & MSG_CTRUNC)
		_exit(1);
	request->count = (rights->cmsg_len - CMSG_LEN(0)) / sizeof(int);
	memcpy(request->fds, CMSG_DATA(rights), request->count * sizeof(int));
}

static int say(int socket, s32 word)
{
	return send(socket, &word, sizeof(word), MSG_NOSIGNAL) < 0 ? -1 : 0;
}

static pid_t fork_sibling(const struct request *request)
{
	struct clone_args args = { .flags = CLONE_PARENT };

	if (request->kind == 'W') {
		args.flags |= CLONE_INTO_CGROUP;
		args.cgroup = request->fds[2];
	}
	return syscall(SYS_clone3, &args, sizeof(args));
}

static int become_worker(const struct request *request)
{
	int i;

	for (i = 2; request->kind == 'w' && i < request->count; i++) {
		if (write(request->fds[i], "0", 1) != 1)
			return -1;
	}
	/* The guest that it restores is to see that cgroup as the root of all. */
	if (request->count > 2 && unshare(CLONE_NEWCGROUP))
		return -1;
	if (setsid() < 0 || setns(request->fds[1], CLONE_NEWNS) || pass_held_to_forks(false))
		return -1;
	prctl(PR_SET_NAME, "criu", 0, 0, 0);
	return prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0);
}

static void close_all(const struct request *request)
{
	int i;

	for (i = 0; i < request->count; i++)
		close(request->fds[i]);
}

void holder_serve(void)
{
	prctl(PR_SET_NAME, "criu-holder", 0, 0, 0);
	/* Otherwise a host that always uses huge pages would fill in sparse mappings. */
	prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
	for (;;) {
		struct request request;
		pid_t pid;

		receive(&request);
		pid = fork_sibling(&request);
		if (pid < 0)
			say(request.fds[0], -errno);
		if (pid) {
			close_all(&request);
			continue;
		}

		if (dup2(request.fds[0], HOLDER_SOCKET) < 0 || say(HOLDER_SOCKET, getpid()))
			_exit(1);
		if (request.kind == 'h' ? hold_memory(request.fds[1], (u64)request.mib << 20) : become_worker(&request))
			_exit(1);
		close_all(&request);
		if (request.kind != 'h')
			return;
		say(HOLDER_SOCKET, (((u64)request.mib << 20) - room_to_hold()) >> 20);
	}
}
