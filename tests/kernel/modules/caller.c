// SPDX-License-Identifier: GPL-2.0
/* Is on the stack when faulty goes wrong, and is not at fault. */
#include "common.h"

int faulty_do(const char *how);

static int set_now(const char *value, const struct kernel_param *parameter)
{
	return faulty_do(value) ? -EIO : 0;
}
module_param_call(now, set_now, NULL, NULL, 0200);
