from tests.backends.choices import check_chosen_products, check_marks_and_digits


def test_marks_and_digits(cpu):
    check_marks_and_digits(cpu)


def test_each_row_gets_its_own_product(cpu):
    check_chosen_products(cpu, 40, 1e-4)
