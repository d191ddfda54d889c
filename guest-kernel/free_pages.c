// SPDX-License-Identifier: GPL-2.0 OR Apache-2.0
/*
 * Tells the host which blocks of memory are free, so that it can take them back. For each block of
 * at most 2 MiB, the guest writes its frame number and order to an I/O port. Other VMMs ignore that port.
 */

#include <linux/init.h>
#include <linux/io.h>
#include <linux/mm.h>
#include <linux/page_reporting.h>
#include <linux/scatterlist.h>

#include "page_reporting.h"
#include "spacelet.h"

#define FREE_BLOCK_PORT 0x510
/* The low bits of the word hold the order. */
#define ORDER_BITS 4
/* A pass reports a sixteenth of each free list. A busy guest would keep asking for more passes. */
#define MAX_PASSES 64

static struct page_reporting_dev_info reporter;
static bool is_registered;
/* Reported since the small blocks last were. */
static unsigned long reported_pages;

static void finish_pending_passes(void)
{
	for (int pass = 0; pass < MAX_PASSES && flush_delayed_work(&reporter.work); pass++)
		;
}

/*
 * A small block costs an exit and splits one of the host's huge pages, so usually only whole regions
 * are reported. But a large program also uses the gaps between pages that stay in use.
 */
static void report_small_blocks(struct work_struct *work)
{
	WRITE_ONCE(page_reporting_order, 0);
	__page_reporting_notify();
	finish_pending_passes();
	WRITE_ONCE(page_reporting_order, PMD_ORDER);
	WRITE_ONCE(reported_pages, 0);
}
static DECLARE_WORK(small_blocks_work, report_small_blocks);

static int report(struct page_reporting_dev_info *info, struct scatterlist *blocks,
		  unsigned int count)
{
	struct scatterlist *block;
	unsigned int index;

	for_each_sg(blocks, block, count, index) {
		u32 order = min(get_order(block->length), PMD_ORDER);
		u32 first = PHYS_PFN(sg_phys(block));
		u32 pages = block->length >> PAGE_SHIFT;

		for (u32 frame = first; frame < first + pages; frame += 1 << order)
			outl(frame << ORDER_BITS | order, FREE_BLOCK_PORT);
		reported_pages += pages;
	}
	/* An idle guest never trims its per-CPU lists, whose pages keep whole regions in use. */
	drain_all_pages(NULL);
	if (READ_ONCE(page_reporting_order) > 0 && reported_pages > totalram_pages() / 4)
		schedule_work(&small_blocks_work);
	return 0;
}

void report_free_pages_now(void)
{
	if (!is_registered)
		return;
	finish_pending_passes();
	flush_work(&small_blocks_work);
}

static int __init free_pages_init(void)
{
	reporter.report = report;
	/* With init_on_free the kernel relies on what free pages hold, which the host may change. */
	is_registered = !want_init_on_free() && !page_reporting_register(&reporter);
	return 0;
}
late_initcall(free_pages_init);
