/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef __CR_HOLDER_H__
#define __CR_HOLDER_H__

/* A holder's socket, and in a worker the socket of CRIU's own RPC. */
#define HOLDER_SOCKET 1

/* Answers the server until it hangs up. It returns only in a new worker. */
extern void holder_serve(void);

#endif
