// SPDX-License-Identifier: GPL-2.0
/* Has the name of one of the distribution's modules. Without an exit, it can never be unloaded. */
#include <linux/module.h>

/* The test writes here, and knows from what it reads later whether the module was reloaded. */
static int mark;
module_param(mark, int, 0644);

static int __init start(void)
{
#ifdef WARNS
	WARN_ON(1);
#endif
	return 0;
}
module_init(start);

#ifdef REMOVABLE
static void __exit stop(void)
{
}
module_exit(stop);
#endif

MODULE_DESCRIPTION("A module for KMM's tests");
MODULE_LICENSE("GPL");
MODULE_VERSION(BUILD);
