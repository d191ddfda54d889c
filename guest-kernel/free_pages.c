// SPDX-License-Identifier: GPL-2.0 OR Apache-2.0
/*
 * Tells the host which 2 MiB regions of memory are free, so that it can take them back.
 * The guest writes each region's number to an I/O port. Other VMMs ignore that port.
 */

#include <linux/init.h>
#include <linux/io.h>
#include <linux/mm.h>
#include <linux/page_reporting.h>
#include <linux/scatterlist.h>

#include "spacelet.h"

#define FREE_REGION_PORT 0x510

static int report(struct page_reporting_dev_info *info, struct scatterlist *blocks,
		  unsigned int count)
{
	struct scatterlist *block;
	unsigned int index;

	for_each_sg(blocks, block, count, index) {
		u32 first = sg_phys(block) >> PMD_SHIFT;
		u32 end = first + (block->length >> PMD_SHIFT);

		for (u32 region = first; region < end; region++)
			outl(region, FREE_REGION_PORT);
	}
	/* An idle guest never trims its per-CPU lists, whose pages keep whole regions in use. */
	drain_all_pages(NULL);
	return 0;
}

static struct page_reporting_dev_info reporter = { .report = report };
static bool is_registered;

void report_free_pages_now(void)
{
	while (is_registered && flush_delayed_work(&reporter.work))
		;
}

static int __init free_pages_init(void)
{
	/* With init_on_free the kernel relies on what free pages hold, which the host may change. */
	is_registered = !want_init_on_free() && !page_reporting_register(&reporter);
	return 0;
}
late_initcall(free_pages_init);
