// SPDX-License-Identifier: GPL-2.0 OR Apache-2.0
/*
 * /proc/gather_pages arranges memory ahead of a snapshot, so that a restored guest writes to few
 * 2 MiB regions. The host copies such a region whole, which is far cheaper than scattered pages.
 *
 * Each write is a list of 32-bit page frame numbers. Those of the pages that can move are moved
 * together, starting in a new region. Closing the file makes the rest of the last region the next
 * memory to be allocated, and reports all free regions to the host.
 */

#include <linux/init.h>
#include <linux/list_sort.h>
#include <linux/memblock.h>
#include <linux/migrate.h>
#include <linux/mm.h>
#include <linux/proc_fs.h>
#include <linux/sched/mm.h>
#include <linux/shrinker.h>
#include <linux/slab.h>
#include <linux/swap.h>
#include <asm/tlb.h>

#include "internal.h"
#include "spacelet.h"

/* Guards all the state below. */
static DEFINE_MUTEX(gather_lock);
/* The unused pages of the region that is being filled. */
static struct page *next_page;
static unsigned int pages_left;
/* Free blocks smaller than a region, which are kept from the allocator until memory is short. */
static LIST_HEAD(fragments);
static unsigned long fragment_pages;

static struct page *take_page(void)
{
	if (!pages_left) {
		next_page = alloc_pages(GFP_NOWAIT | __GFP_MOVABLE | __GFP_ZERO, PMD_ORDER);
		if (!next_page)
			return NULL;
		split_page(next_page, PMD_ORDER);
		pages_left = 1 << PMD_ORDER;
	}
	pages_left--;
	return next_page++;
}

static void free_unused_pages(void)
{
	for (; pages_left; pages_left--)
		__free_page(next_page++);
	drain_all_pages(NULL);
}

static struct folio *migration_target(struct folio *source, unsigned long unused)
{
	struct page *page = take_page();

	return page ? page_folio(page) : NULL;
}

/* Moves the pages that belong to processes and to the page cache. */
static void move_user_pages(const unsigned long *frames)
{
	LIST_HEAD(folios);
	unsigned long frame;

	lru_cache_disable();
	for_each_set_bit(frame, frames, max_pfn) {
		struct folio *folio = folio_get_nontail_page(pfn_to_page(frame));

		if (!folio)
			continue;
		if (folio_test_lru(folio) && !folio_test_large(folio))
			isolate_folio_to_list(folio, &folios);
		folio_put(folio);
	}
	migrate_pages(&folios, migration_target, NULL, 0, MIGRATE_SYNC, MR_SYSCALL, NULL);
	putback_movable_pages(&folios);
	lru_cache_enable();
}

enum table_level { PTE_TABLE, PMD_TABLE, PUD_TABLE };

/* The constructors fail only if a lock must be allocated, which this rules out. */
static_assert(!ALLOC_SPLIT_PTLOCKS && CONFIG_PGTABLE_LEVELS == 4);
/* A process has one top table, not a second for user mode. */
static_assert(!IS_ENABLED(CONFIG_MITIGATION_PAGE_TABLE_ISOLATION));

static void move_table_state(struct ptdesc *new, struct ptdesc *old, enum table_level level)
{
	switch (level) {
	case PTE_TABLE:
		pagetable_pte_ctor(new);
		pagetable_pte_dtor(old);
		break;
	case PMD_TABLE:
		pagetable_pmd_ctor(new);
		swap(new->pmd_huge_pte, old->pmd_huge_pte);
		pagetable_pmd_dtor(old);
		break;
	case PUD_TABLE:
		pagetable_pud_ctor(new);
		pagetable_pud_dtor(old);
		break;
	}
}

/* Moves the table that `entry` points to. */
static void move_table(struct mm_struct *mm, u64 *entry, enum table_level level)
{
	struct page *new = take_page();
	struct page *old;
	u64 value;

	if (!new)
		return;
	/* No CPU may set an accessed or dirty bit in the old table once it has been copied. */
	value = xchg(entry, 0);
	flush_tlb_mm(mm);
	tlb_remove_table_sync_one();
	old = pfn_to_page(PHYS_PFN(value & PTE_PFN_MASK));
	copy_page(page_address(new), page_address(old));
	move_table_state(page_ptdesc(new), page_ptdesc(old), level);
	smp_store_release(entry, (value & ~PTE_PFN_MASK) | page_to_phys(new));
	__free_page(old);
}

/* `level` is that of the tables which the entries point to. */
static void move_tables_below(struct mm_struct *mm, u64 *entries, unsigned int count,
			      enum table_level level, const unsigned long *frames)
{
	for (u64 *entry = entries; entry < entries + count; entry++) {
		if ((*entry & (_PAGE_PRESENT | _PAGE_PSE)) != _PAGE_PRESENT)
			continue;
		if (test_bit(PHYS_PFN(*entry & PTE_PFN_MASK), frames))
			move_table(mm, entry, level);
		if (level != PTE_TABLE)
			move_tables_below(mm, __va(*entry & PTE_PFN_MASK), PTRS_PER_PTE, level - 1,
					  frames);
	}
}

/* The address space of the first process whose id is at least `*id`, which is then passed. */
static struct mm_struct *next_address_space(int *id)
{
	struct mm_struct *mm = NULL;
	struct pid *pid;

	rcu_read_lock();
	while (!mm && (pid = find_ge_pid(*id, &init_pid_ns))) {
		struct task_struct *task = pid_task(pid, PIDTYPE_TGID);

		*id = pid_nr(pid) + 1;
		if (task)
			mm = get_task_mm(task);
	}
	rcu_read_unlock();
	return mm;
}

/* With nested paging, the host sees each walk of a guest's page table as a write to it. */
static void move_all_tables(const unsigned long *frames)
{
	struct mm_struct *mm;
	int id = 1;

	while ((mm = next_address_space(&id))) {
		mmap_write_lock(mm);
		if (!mm_take_all_locks(mm)) {
			move_tables_below(mm, (u64 *)mm->pgd, KERNEL_PGD_BOUNDARY, PUD_TABLE,
					  frames);
			mm_drop_all_locks(mm);
		}
		mmap_write_unlock(mm);
		mmput(mm);
	}
}

static ssize_t gather_write(struct file *file, const char __user *buffer, size_t length,
			    loff_t *position)
{
	unsigned long *frames __free(kvfree) = kvzalloc(bitmap_size(max_pfn), GFP_KERNEL);

	if (!frames)
		return -ENOMEM;
	if (length % sizeof(u32))
		return -EINVAL;
	for (size_t offset = 0; offset < length; offset += sizeof(u32)) {
		u32 frame;

		if (get_user(frame, (const u32 __user *)(buffer + offset)))
			return -EFAULT;
		if (frame >= max_pfn || !pfn_valid(frame))
			return -EINVAL;
		__set_bit(frame, frames);
	}
	mutex_lock(&gather_lock);
	free_unused_pages();
	move_user_pages(frames);
	move_all_tables(frames);
	mutex_unlock(&gather_lock);
	return length;
}

/* The allocator prefers small blocks, which lie between the pages that are in use. */
static void hold_fragments(struct zone *zone)
{
	spin_lock_irq(&zone->lock);
	for (unsigned int order = 0; order < PMD_ORDER; order++) {
		struct list_head *blocks = &zone->free_area[order].free_list[MIGRATE_MOVABLE];
		struct page *page, *next;

		list_for_each_entry_safe(page, next, blocks, buddy_list) {
			if (!__isolate_free_page(page, order))
				break;
			/* A snapshot leaves out pages of zeros. */
			memset(page_address(page), 0, PAGE_SIZE << order);
			set_page_private(page, order);
			list_add(&page->buddy_list, &fragments);
			fragment_pages += 1 << order;
		}
	}
	spin_unlock_irq(&zone->lock);
}

static unsigned long release_fragments(void)
{
	unsigned long released = fragment_pages;
	struct page *page, *next;

	list_for_each_entry_safe(page, next, &fragments, buddy_list) {
		struct zone *zone = page_zone(page);
		unsigned int order = page_private(page);

		list_del(&page->buddy_list);
		set_page_private(page, 0);
		spin_lock_irq(&zone->lock);
		__putback_isolated_page(page, order, get_pageblock_migratetype(page));
		spin_unlock_irq(&zone->lock);
	}
	fragment_pages = 0;
	return released;
}

static int compare_blocks(void *unused, const struct list_head *left, const struct list_head *right)
{
	return left < right;
}

/* A guest then grows downward from its highest free region, where the host gives it huge pages. */
static void sort_free_regions(struct zone *zone)
{
	spin_lock_irq(&zone->lock);
	for (unsigned int order = PMD_ORDER; order < NR_PAGE_ORDERS; order++)
		list_sort(NULL, &zone->free_area[order].free_list[MIGRATE_MOVABLE], compare_blocks);
	spin_unlock_irq(&zone->lock);
}

static int gather_release(struct inode *inode, struct file *file)
{
	struct zone *zone;

	mutex_lock(&gather_lock);
	lru_add_drain_all();
	drain_all_pages(NULL);
	/* Fragments from an earlier call may now join their neighbours. */
	release_fragments();
	for_each_populated_zone(zone)
		hold_fragments(zone);
	free_unused_pages();
	mutex_unlock(&gather_lock);
	report_free_pages_now();
	for_each_populated_zone(zone)
		sort_free_regions(zone);
	return 0;
}

static unsigned long count_fragments(struct shrinker *shrinker, struct shrink_control *control)
{
	return READ_ONCE(fragment_pages) ?: SHRINK_EMPTY;
}

static unsigned long scan_fragments(struct shrinker *shrinker, struct shrink_control *control)
{
	unsigned long released;

	if (!mutex_trylock(&gather_lock))
		return SHRINK_STOP;
	released = release_fragments();
	mutex_unlock(&gather_lock);
	return released;
}

static const struct proc_ops gather_ops = {
	.proc_write = gather_write,
	.proc_release = gather_release,
};

static int __init gather_pages_init(void)
{
	struct shrinker *shrinker = shrinker_alloc(0, "gather_pages");

	if (!shrinker)
		return -ENOMEM;
	shrinker->count_objects = count_fragments;
	shrinker->scan_objects = scan_fragments;
	/* Releasing costs nothing, so it comes before any other reclaim. */
	shrinker->seeks = 0;
	shrinker->batch = 1;
	shrinker_register(shrinker);
	return proc_create("gather_pages", 0200, NULL, &gather_ops) ? 0 : -ENOMEM;
}
late_initcall(gather_pages_init);
