from pannier.formats.convert import convert


def files_in(folder):
    return {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}


def convert_folder(folder, destination):
    return convert(files_in(folder), destination, lambda done, total: None)
